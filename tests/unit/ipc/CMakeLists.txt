shunter_test(ipc unit shunter_ipc)
