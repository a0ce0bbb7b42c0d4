#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter {

// Calls `import` with a copy of `fd`, for a driver that keeps the copy if it succeeds. Lavapipe
// also closes it when it fails, so it is closed here only if the number still names the same file.
inline absl::Status LendFd(int fd, absl::FunctionRef<absl::Status(int)> import) {
  UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return SystemError("cannot duplicate the fd", errno);
  const absl::Status status = import(copy.get());
  struct stat ours = {};
  struct stat lent = {};
  if (status.ok() || fstat(fd, &ours) != 0 || fstat(copy.get(), &lent) != 0 ||
      ours.st_dev != lent.st_dev || ours.st_ino != lent.st_ino) {
    std::ignore = copy.release();
  }
  return status;
}

}  // namespace shunter
