set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
# All that clang-tidy needs to have been built.
add_custom_target(generated_code)

# shunter_proto(NAME FILE pb|grpc.pb DEPENDENCY...): the library shunter_NAME from FILE.proto.
function(shunter_proto name file kind)
  set(flags --cpp_out=${generated})
  if(kind STREQUAL "grpc.pb")
    set(flags --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(
    OUTPUT ${generated}/${file}.${kind}.cc ${generated}/${file}.${kind}.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${file}.proto
    DEPENDS ${file}.proto)
  add_custom_target(generated_${name} DEPENDS ${generated}/${file}.${kind}.cc)
  add_dependencies(generated_code generated_${name})
  add_library(shunter_${name} STATIC ${generated}/${file}.${kind}.cc)
  add_dependencies(shunter_${name} generated_${name})
  set_target_properties(shunter_${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(shunter_${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
  target_link_libraries(shunter_${name} PUBLIC protobuf::libprotobuf ${ARGN})
endfunction()

shunter_proto(types_proto shunter/v1/types pb)
shunter_proto(module_proto shunter/module/v1/module pb shunter_types_proto)
shunter_proto(api_proto shunter/v1/shunter pb shunter_types_proto)
shunter_proto(local_proto shunter/local/v1/local pb shunter_api_proto)
shunter_proto(worker_proto shunter/internal/worker pb shunter_local_proto)
shunter_proto(onnx_proto shunter/internal/onnx pb)
if(NOT SHUNTER_CORE_ONLY)
  shunter_proto(config_proto inference/model_config pb)
  shunter_proto(inference_proto inference/grpc_service pb shunter_config_proto)
  shunter_proto(inference_grpc inference/grpc_service grpc.pb shunter_inference_proto gRPC::grpc++)
  shunter_proto(api_grpc shunter/v1/shunter grpc.pb shunter_api_proto gRPC::grpc++)
endif()

shunter_add_folders()
