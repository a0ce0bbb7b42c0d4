if(SHUNTER_CORE_ONLY)
  return()
endif()

add_library(stand_in_vulkan MODULE stand_in_driver.cc)
target_include_directories(stand_in_vulkan SYSTEM PRIVATE ${VULKAN_INCLUDE_DIR})
target_link_libraries(stand_in_vulkan PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(stand_in_vulkan PRIVATE -O0)
set_target_properties(stand_in_vulkan PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

# test_interop.py runs it, since it needs a daemon and a choice of driver.
if(TARGET shunter_example_renderer)
  add_executable(vulkan_application application_test.cc)
  target_link_libraries(vulkan_application PRIVATE shunter_example_renderer GTest::gmock GTest::gtest_main)
  target_compile_options(vulkan_application PRIVATE -O0)
  set_target_properties(vulkan_application PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()

# test_backend.py runs it, with a choice of driver.
add_custom_command(OUTPUT count.inc
  COMMAND ${GLSLC} --target-env=vulkan1.2 -mfmt=num -o count.inc ${CMAKE_CURRENT_SOURCE_DIR}/count.comp
  DEPENDS count.comp VERBATIM)
add_custom_target(generated_test_spirv DEPENDS count.inc)
add_dependencies(generated_code generated_test_spirv)
add_executable(vulkan_device device_test.cc)
add_dependencies(vulkan_device generated_test_spirv)
target_include_directories(vulkan_device PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(vulkan_device PRIVATE shunter_vulkan GTest::gmock GTest::gtest_main)
target_compile_options(vulkan_device PRIVATE -O0)
set_target_properties(vulkan_device PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
