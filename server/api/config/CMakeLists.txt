shunter_library(config shunter_access)
target_link_libraries(shunter_config PRIVATE CLI11::CLI11 PkgConfig::tomlplusplus)
target_compile_definitions(shunter_config PRIVATE SHUNTER_VERSION="${PROJECT_VERSION}")
