#include "server/sandbox/sandbox.h"

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/file.h"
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

// Some of root's let it read another process's memory in spite of Landlock. Those that stay are for
// libraries in another user's folder, pinned memory, and placing pages.
absl::Status DropCapabilities() {
  constexpr uint32_t kKept =
      CAP_TO_MASK(CAP_DAC_OVERRIDE) | CAP_TO_MASK(CAP_IPC_LOCK) | CAP_TO_MASK(CAP_SYS_NICE);
  __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets = {};
  if (syscall(SYS_capget, &header, sets.data()) == 0) {
    // A service manager may forbid capset to a process that has nothing to drop.
    if ((sets[0].permitted & ~kKept) == 0 && sets[1].permitted == 0) return absl::OkStatus();
    sets = {{{.effective = sets[0].effective & kKept, .permitted = sets[0].permitted & kKept}}};
    if (syscall(SYS_capset, &header, sets.data()) == 0) return absl::OkStatus();
  }
  return SystemError("the sandbox (see --no-sandbox): cannot drop capabilities", errno);
}

}  // namespace

absl::Status EnterBeforeDriver(const Options& options) {
  RETURN_IF_ERROR(DropCapabilities());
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
