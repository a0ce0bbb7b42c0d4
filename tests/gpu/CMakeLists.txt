shunter_add_folders()
