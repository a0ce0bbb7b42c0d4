add_library(module_test_kernel MODULE kernel.c)
target_include_directories(module_test_kernel PRIVATE ${PROJECT_SOURCE_DIR})

shunter_test(module unit shunter_module)
add_dependencies(module_test module_test_kernel)
target_compile_definitions(module_test PRIVATE KERNEL_LIBRARY="$<TARGET_FILE:module_test_kernel>")
