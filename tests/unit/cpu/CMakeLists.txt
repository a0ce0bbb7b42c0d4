shunter_test(cpu unit shunter_cpu)

foreach(variant 1 2)
  add_library(cpu_test_kernels_${variant} MODULE kernels.c)
  target_include_directories(cpu_test_kernels_${variant} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(cpu_test_kernels_${variant} PRIVATE VARIANT=${variant} _GNU_SOURCE)
  add_dependencies(cpu_test cpu_test_kernels_${variant})
endforeach()
target_link_options(cpu_test_kernels_2 PRIVATE LINKER:-z,nodelete)
target_compile_definitions(cpu_test PRIVATE FIRST_LIBRARY="$<TARGET_FILE:cpu_test_kernels_1>"
                                            SECOND_LIBRARY="$<TARGET_FILE:cpu_test_kernels_2>")
