#pragma once

#include <algorithm>
#include <chrono>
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

}  // namespace shunter::client::internal
