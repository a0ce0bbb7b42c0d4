#pragma once

#include <malloc.h>

#include <atomic>
#include <chrono>

#include "base/clock.h"
#include "server/control/alarm.h"

namespace shunter::control {

// Gives the system the memory that the allocator would keep. Thread-safe.
class HeapTrimmer {
 public:
  // Much has been freed, or soon will be: a transport lets go of its buffers after a call ends.
  void Schedule() {
    const Time due = Clock::now() + kDelay;
    last_due_ = due;
    alarm_.Set(due);
  }

 private:
  static constexpr Duration kDelay = std::chrono::milliseconds(500);

  void Trim() {
    if (const Time due = last_due_; due > Clock::now()) alarm_.Set(due);
    malloc_trim(0);
  }

  std::atomic<Time> last_due_;
  Alarm alarm_{[this] { Trim(); }};
};

}  // namespace shunter::control
