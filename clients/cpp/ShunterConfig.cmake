# find_package(Shunter) defines Shunter::client, and Shunter::vulkan for Vulkan applications.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(absl CONFIG)
# Debian's gRPC package needs Protobuf to have been found in MODULE mode first.
find_dependency(Protobuf MODULE)
find_dependency(gRPC CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/ShunterTargets.cmake)
