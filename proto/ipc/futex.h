// Sleeping on a word that may lie in shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

#include "base/clock.h"

namespace shunter::ipc {

// Returns if `word` is not `expected`, when one of `bits` is woken, at `deadline`, or for no
// reason.
inline void FutexWait(const std::atomic<uint32_t>& word, uint32_t expected, Time deadline,
                      uint32_t bits = FUTEX_BITSET_MATCH_ANY) {
  const int64_t nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  // The bitset form takes an absolute time on the monotonic clock.
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected, deadline == kNever ? nullptr : &until,
          nullptr, bits);
}

inline void FutexWake(const std::atomic<uint32_t>& word, uint32_t bits = FUTEX_BITSET_MATCH_ANY) {
  syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, bits);
}

}  // namespace shunter::ipc
