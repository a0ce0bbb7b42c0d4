#pragma once

#include <algorithm>
#include <chrono>

#include "base/clock.h"

namespace shunter::control {

// How long a device waits before it starts another worker. The pause doubles with each death, and
// halves for each second that the worker lived, so deaths a second apart cost nothing.
class Backoff {
 public:
  static constexpr Duration kFirstPause = std::chrono::milliseconds(25);
  static constexpr Duration kLongestPause = std::chrono::seconds(5);

  // `lived` is zero for a worker that never opened its device.
  Duration PauseAfter(Duration lived) {
    Duration pause = next_;
    for (auto left = std::chrono::floor<std::chrono::seconds>(lived).count();
         left > 0 && pause >= kFirstPause; --left) {
      pause /= 2;
    }
    if (pause < kFirstPause) pause = {};
    next_ = std::clamp(pause * 2, kFirstPause, kLongestPause);
    return pause;
  }

 private:
  Duration next_ = {};
};

}  // namespace shunter::control
