if(SHUNTER_CORE_ONLY)
  return()
endif()

add_library(stand_in_vulkan MODULE stand_in_driver.cc)
target_include_directories(stand_in_vulkan SYSTEM PRIVATE ${VULKAN_INCLUDE_DIR})
target_link_libraries(stand_in_vulkan PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(stand_in_vulkan PRIVATE -O0)
set_target_properties(stand_in_vulkan PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
