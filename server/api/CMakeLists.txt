if(SHUNTER_CORE_ONLY)
  return()
endif()

add_subdirectory(kserve)

shunter_library(api shunter_control shunter_kserve shunter_api_grpc gRPC::grpc++_reflection)
target_compile_definitions(shunter_api PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
shunter_program(shunterd shunter_api CLI11::CLI11)
