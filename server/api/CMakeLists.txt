if(SHUNTER_CORE_ONLY)
  return()
endif()

add_subdirectory(access)
add_subdirectory(config)
add_subdirectory(kserve)
add_subdirectory(status)

shunter_library(api shunter_config shunter_kserve shunter_status_page shunter_api_grpc gRPC::grpc++_reflection)
target_compile_definitions(shunter_api PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
shunter_program(shunterd shunter_api)
