// How a CPU's other lanes leave its cores to the urgent ones. They stop between workgroups, so a
// program needs no cutting, and keeps its scratch meanwhile.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "backends/hal/hold_allowance.h"
#include "base/clock.h"

namespace shunter::cpu {

// Counts the urgent work that wants the cores. Thread-safe.
class RightOfWay {
 public:
  void Claim() { ++claims_; }
  void Release();
  bool claimed() const { return claims_.load(std::memory_order_relaxed) > 0; }
  void AwaitRelease(Time until);

 private:
  std::atomic<int> claims_ = 0;
  std::mutex mutex_;
  std::condition_variable released_;
};

// How one piece of work behaves towards urgent work. The default never stops.
class Courtesy {
 public:
  Courtesy() = default;
  // `attentive` says that urgent work is expected.
  Courtesy(RightOfWay& way, bool attentive) : way_(&way), attentive_(attentive) {}

  // Whether it should look up every few microseconds, at some cost.
  bool attentive() const { return attentive_; }
  // Whether it should stop now. For any of its threads.
  bool due() const { return way_ != nullptr && way_->claimed() && Clock::now() >= excused_until_; }

  // Waits, if that is due. For its lane's thread, while no other is in the work.
  void GiveWay();

 private:
  RightOfWay* way_ = nullptr;
  bool attentive_ = false;
  // From when it is first held.
  std::optional<hal::HoldAllowance> allowance_;
  Time excused_until_;
};

}  // namespace shunter::cpu
