shunter_library(kserve shunter_access shunter_serving shunter_inference_grpc PkgConfig::httplib)
target_compile_definitions(shunter_kserve PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
