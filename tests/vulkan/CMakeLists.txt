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
