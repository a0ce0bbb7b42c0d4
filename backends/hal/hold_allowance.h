#pragma once

#include "base/clock.h"

namespace shunter::hal {

// How long a piece of work may be held at its yield points: kGrace, and half of the time since it
// started. So it ends however much urgent work there is, and does not pass for a hung kernel.
class HoldAllowance {
 public:
  static constexpr Duration kGrace = std::chrono::milliseconds(250);
  // How long work that has used up its allowance runs before it is held again.
  static constexpr Duration kRespite = std::chrono::milliseconds(10);

  explicit HoldAllowance(Time started) : started_(started) {}

  Duration Left(Time now) const { return kGrace + (now - started_) / 2 - held_; }
  void Spend(Duration held) { held_ += held; }

 private:
  Time started_;
  Duration held_ = {};
};

}  // namespace shunter::hal
