#include "backends/cuda/log.h"

#include "spdlog/spdlog.h"

namespace shunter::cuda {

void LogWarning(std::string_view message) { spdlog::warn(message); }

void LogDetail(std::string_view message) { spdlog::debug(message); }

}  // namespace shunter::cuda
