shunter_library(control shunter_module shunter_ipc shunter_worker_proto shunter_log prometheus-cpp::core
  nlohmann_json::nlohmann_json)
