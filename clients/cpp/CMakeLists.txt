shunter_library(client absl::status absl::statusor)
target_link_libraries(shunter_client PRIVATE shunter_base shunter_ipc shunter_api_grpc ${CMAKE_DL_LIBS})
target_compile_features(shunter_client PUBLIC cxx_std_20)
target_include_directories(shunter_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(shunter_client PROPERTIES EXPORT_NAME client)

add_subdirectory(vulkan)

include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/Shunter)
write_basic_package_version_file(ShunterConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS shunter_client shunter_base shunter_ipc shunter_api_grpc shunter_local_proto
        shunter_api_proto shunter_types_proto
        EXPORT ShunterTargets COMPONENT client)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT client)
install(EXPORT ShunterTargets NAMESPACE Shunter:: DESTINATION ${package_directory} COMPONENT client)
install(FILES ShunterConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/ShunterConfigVersion.cmake
        DESTINATION ${package_directory} COMPONENT client)
