shunter_library(log shunter_base)
target_link_libraries(shunter_log PRIVATE spdlog::spdlog)
