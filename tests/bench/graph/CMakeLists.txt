if(NOT TARGET shunter_cuda_headers)
  return()
endif()

add_executable(shunter-bench-graph main.cc)
target_link_libraries(shunter-bench-graph PRIVATE shunter_cuda shunter_cuda_headers)
