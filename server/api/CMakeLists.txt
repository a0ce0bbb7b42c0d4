if(SHUNTER_CORE_ONLY)
  return()
endif()

shunter_library(api shunter_control shunter_api_grpc gRPC::grpc++_reflection PkgConfig::httplib)
target_compile_definitions(shunter_api PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
shunter_program(shunterd shunter_api CLI11::CLI11)
