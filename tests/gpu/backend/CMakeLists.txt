if(NOT TARGET shunter_cuda_headers)
  return()
endif()

shunter_test(gpu gpu shunter_cuda shunter_cuda_headers)
# The references do hundreds of millions of operations.
set_source_files_properties(reference.cc PROPERTIES COMPILE_OPTIONS -O2)
