if(SHUNTER_CORE_ONLY)
  add_library(shunter_vulkan STATIC absent/backend.cc)
  target_link_libraries(shunter_vulkan PUBLIC shunter_hal)
  return()
endif()

# Only the header: the library is opened at run time.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h REQUIRED)

shunter_library(vulkan shunter_hal shunter_vulkan_kernels shunter_log ${CMAKE_DL_LIBS})
target_include_directories(shunter_vulkan SYSTEM PRIVATE ${VULKAN_INCLUDE_DIR})
target_compile_definitions(shunter_vulkan PRIVATE VK_NO_PROTOTYPES)
