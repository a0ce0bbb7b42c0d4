#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>
#include <string>

#include "base/clock.h"
#include "base/status.h"
#include "shunter/client.h"

namespace shunter::client::internal {

inline constexpr auto kInterruptInterval = std::chrono::milliseconds(50);

// Within a range that can be added to a clock's time.
inline std::chrono::nanoseconds Bounded(std::chrono::nanoseconds timeout) {
  return std::clamp<std::chrono::nanoseconds>(timeout, {}, std::chrono::years(10));
}

// For a field in which zero would mean no limit.
inline uint64_t ToMicroseconds(std::chrono::nanoseconds limit) {
  return std::max<int64_t>(std::chrono::ceil<std::chrono::microseconds>(Bounded(limit)).count(), 1);
}

// Calls `block` until it returns true. It must return by the time that it is given. `detail` ends
// the message if patience runs out.
absl::Status WaitPatiently(const Patience& patience, const char* detail, const auto& block) {
  Time now = Clock::now();
  const Time deadline = patience.timeout ? now + Bounded(*patience.timeout) : kNever;
  for (Time question = now + kInterruptInterval; !block(std::min(deadline, question));) {
    now = Clock::now();
    if (now >= deadline)
      return absl::DeadlineExceededError(std::string("the wait timed out") + detail);
    if (now < question) continue;
    question = now + kInterruptInterval;
    if (patience.interrupted && patience.interrupted()) {
      return absl::CancelledError(std::string("the wait was interrupted") + detail);
    }
  }
  return absl::OkStatus();
}

using TimedLock = std::unique_lock<std::timed_mutex>;

// For a mutex that is held across a call to the daemon.
inline absl::StatusOr<TimedLock> LockPatiently(std::timed_mutex& mutex, const Patience& patience) {
  TimedLock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  RETURN_IF_ERROR(
      WaitPatiently(patience, "", [&](Time deadline) { return lock.try_lock_until(deadline); }));
  return lock;
}

// Whether it is how a call ends when its patience has.
inline bool GaveUp(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status);
}

}  // namespace shunter::client::internal
