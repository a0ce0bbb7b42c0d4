#pragma once

#include "absl/status/status.h"
#include "server/sandbox/paths.h"

namespace shunter::sandbox {

// From now on this thread, and the threads that it starts, can open nothing else. Fds that are
// open, or are passed later, still work. UNIMPLEMENTED if the kernel has no Landlock.
absl::Status ConfineFiles(const Paths& paths);

}  // namespace shunter::sandbox
