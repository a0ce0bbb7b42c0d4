// Confines a worker, in two parts, before it loads any module. docs/sandbox.md is the guide.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"

namespace shunter::sandbox {

struct Options {
  bool gpu = false;
  // The only folder that it may write to. Empty means none.
  std::filesystem::path cache_directory;
  // Besides the system's.
  std::vector<std::filesystem::path> readable;
};

// While the process has one thread. It points the drivers' caches into the cache directory.
absl::Status EnterBeforeDriver(const Options& options);
// Once the device is open, since drivers use sockets as they start.
absl::Status EnterAfterDriver();

}  // namespace shunter::sandbox
