if(SHUNTER_CORE_ONLY)
  return()
endif()

add_executable(shunter-bench-client main.cc)
target_link_libraries(shunter-bench-client PRIVATE shunter_client shunter_base)
