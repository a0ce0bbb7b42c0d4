if(SHUNTER_TESTS)
  shunter_add_folders()
endif()
