if(NOT TARGET shunter_cuda_headers)
  return()
endif()

add_executable(shunter-bench-cuda main.cc)
target_link_libraries(shunter-bench-cuda PRIVATE shunter_cuda shunter_cuda_headers)
