if(NOT TARGET shunter_cuda_headers)
  return()
endif()

shunter_test(cuda_device unit shunter_cuda shunter_cuda_headers)
add_dependencies(cuda_device_test stand_in_cuda)
target_compile_definitions(cuda_device_test PRIVATE STAND_IN_FOLDER="$<TARGET_FILE_DIR:stand_in_cuda>")
