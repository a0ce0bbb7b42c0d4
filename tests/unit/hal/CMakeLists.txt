shunter_test(hal unit shunter_hal)
