shunter_test(worker unit shunter_rings_rig)
