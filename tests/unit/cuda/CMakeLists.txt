# The parts of the CUDA backend that need neither a GPU nor its headers, so that any machine tests them.
shunter_test(cuda unit shunter_hal)
foreach(part branches choice_cache cubin_cache kernel_forms)
  target_sources(cuda_test PRIVATE ${PROJECT_SOURCE_DIR}/backends/cuda/${part}.cc)
endforeach()

add_subdirectory(device)
