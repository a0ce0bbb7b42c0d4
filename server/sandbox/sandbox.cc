#include "server/sandbox/sandbox.h"

#include <cstdlib>

#include "base/log/log.h"
#include "base/status.h"
#include "server/sandbox/files.h"
#include "server/sandbox/system_calls.h"

namespace shunter::sandbox {
namespace {

// A kernel that lacks a part still serves.
absl::Status Tolerate(const absl::Status& status, const char* consequence) {
  if (!absl::IsUnimplemented(status)) return WithContext(status, "the sandbox (see --no-sandbox)");
  log::Warning(std::string(status.message()) + ", so modules can " + consequence);
  return absl::OkStatus();
}

}  // namespace

absl::Status EnterBeforeDriver(const Options& options) {
  Paths paths = ListSystemPaths(options.gpu);
  paths.readable.insert(paths.readable.end(), options.readable.begin(), options.readable.end());
  if (!options.cache_directory.empty()) paths.own.push_back(options.cache_directory);
  if (!options.cache_directory.empty() && options.gpu) {
    const std::filesystem::path drivers =
        std::filesystem::absolute(options.cache_directory) / "drivers";
    std::error_code ignored;
    std::filesystem::create_directory(drivers, ignored);
    for (const char* variable : {"CUDA_CACHE_PATH", "XDG_CACHE_HOME", "TMPDIR"}) {
      setenv(variable, drivers.c_str(), 1);
    }
  }
  return Tolerate(ConfineFiles(paths), "open any file that the daemon's user can");
}

absl::Status EnterAfterDriver() {
  return Tolerate(ConfineSystemCalls(), "use the network and run programs");
}

}  // namespace shunter::sandbox
