if(SHUNTER_CORE_ONLY)
  return()
endif()

add_library(shunter_cuda STATIC absent/backend.cc)
target_link_libraries(shunter_cuda PUBLIC shunter_hal)
