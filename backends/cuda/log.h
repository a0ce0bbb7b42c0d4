// The process's log, for what cannot be returned as an error.
#pragma once

#include <string_view>

namespace shunter::cuda {

void LogWarning(std::string_view message);

// At the debug level.
void LogDetail(std::string_view message);

}  // namespace shunter::cuda
