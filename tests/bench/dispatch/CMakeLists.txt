if(SHUNTER_CORE_ONLY)
  return()
endif()

set(generated ${PROJECT_BINARY_DIR}/generated)
shunter_proto(echo_proto echo pb)
shunter_proto(echo_grpc echo grpc.pb shunter_echo_proto gRPC::grpc++)
add_executable(shunter-bench-invoke main.cc)
target_link_libraries(shunter-bench-invoke PRIVATE shunter_client shunter_base shunter_api_grpc shunter_echo_grpc)
