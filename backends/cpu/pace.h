#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>

#include "base/clock.h"

namespace shunter::cpu {

// Work shorter than this is done sooner than another thread could be woken for it.
inline constexpr Duration kQuick = std::chrono::microseconds(20);

// Predicts from its latest runs whether a piece of work will be quick. Any thread may use it; two
// that record at once may lose a measurement.
class Pace {
 public:
  bool quick() const { return runs_owed_.load(std::memory_order_relaxed) == 0; }

  void Record(Duration taken) {
    int owed = runs_owed_.load(std::memory_order_relaxed);
    // A run that is a little slow may only have been interrupted. One that is very slow suggests
    // that the time depends on the data.
    owed = taken <= kQuick ? std::max(owed - 1, 0) : std::max(owed, taken < kVerySlow ? 1 : 64);
    if (taken > kNeverAgain) owed = std::numeric_limits<int>::max();
    runs_owed_.store(owed, std::memory_order_relaxed);
  }

 private:
  static constexpr Duration kVerySlow = std::chrono::milliseconds(1);
  static constexpr Duration kNeverAgain = std::chrono::milliseconds(50);

  // The quick runs still needed for the work to be trusted.
  std::atomic<int> runs_owed_ = 8;
};

}  // namespace shunter::cpu
