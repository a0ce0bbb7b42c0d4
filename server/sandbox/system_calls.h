#pragma once

#include "absl/status/status.h"

namespace shunter::sandbox {

// From now on no thread of this process can make a socket or a process, run a program, signal or
// trace another process, or change a file's mode or owner. Such calls fail with EPERM.
// UNIMPLEMENTED if the kernel has no seccomp filters.
absl::Status ConfineSystemCalls();

}  // namespace shunter::sandbox
