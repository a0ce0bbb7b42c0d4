if(SHUNTER_CORE_ONLY)
  return()
endif()

# The program carries the kernel header, so that it needs no installed files.
set(abi_file ${PROJECT_SOURCE_DIR}/kernels/abi.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${abi_file})
file(READ ${abi_file} abi_header)
configure_file(abi_header.h.in abi_header.h @ONLY)
install(FILES ${abi_file} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shunter)

shunter_library(module_tool shunter_module absl::cleanup nlohmann_json::nlohmann_json)
target_include_directories(shunter_module_tool SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
shunter_program(shunter-module shunter_module_tool CLI11::CLI11)
# Parsing options takes no time to run and much to optimise.
target_compile_options(shunter-module PRIVATE -O0)
