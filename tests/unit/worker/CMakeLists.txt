shunter_test(worker unit shunter_worker shunter_fake)
