shunter_library(cli shunter_client shunter_base nlohmann_json::nlohmann_json)
shunter_program(shunter shunter_cli CLI11::CLI11)
