// The child of a fork has the parent's sockets and rings, and none of its threads. Using them, or
// shutting them down, would harm the parent.
#pragma once

#include <pthread.h>

#include <atomic>

#include "absl/status/status.h"

namespace shunter::client::internal {

// Whether this process was forked from one that had called this. Every connection does.
inline bool Forked() {
  static std::atomic<bool> forked = false;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return forked.load(std::memory_order_relaxed);
}

inline absl::Status CheckNotForked() {
  if (!Forked()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this process was forked from one that had connected to the daemon; fork before connecting, "
      "or start processes with spawn");
}

// While it lives, the child of a fork closes its copy of an fd.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(int fd);
  ClosedInChildren(const ClosedInChildren&) = delete;
  ClosedInChildren& operator=(const ClosedInChildren&) = delete;
  ~ClosedInChildren();

 private:
  const int fd_;
};

}  // namespace shunter::client::internal
