shunter_test(base unit shunter_base)
