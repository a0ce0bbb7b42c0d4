pkg_check_modules(seccomp REQUIRED IMPORTED_TARGET libseccomp)
shunter_library(sandbox shunter_base shunter_log PkgConfig::seccomp nlohmann_json::nlohmann_json)
