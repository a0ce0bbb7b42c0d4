# Apart from the client library, which needs nothing of Vulkan. This needs only its header.
find_path(VULKAN_INCLUDE_DIR vulkan/vulkan_core.h)
if(NOT VULKAN_INCLUDE_DIR)
  return()
endif()

shunter_library(client_vulkan shunter_client)
target_link_libraries(shunter_client_vulkan PRIVATE shunter_base shunter_ipc shunter_api_grpc)
target_include_directories(shunter_client_vulkan SYSTEM PUBLIC $<BUILD_INTERFACE:${VULKAN_INCLUDE_DIR}>)
target_compile_definitions(shunter_client_vulkan PRIVATE VK_NO_PROTOTYPES)
set_target_properties(shunter_client_vulkan PROPERTIES EXPORT_NAME vulkan)
# It is installed with the client, so it is built with it.
add_dependencies(programs shunter_client_vulkan)
install(TARGETS shunter_client_vulkan EXPORT ShunterTargets COMPONENT client)
