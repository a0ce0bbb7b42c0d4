#include "backends/cpu/right_of_way.h"

namespace shunter::cpu {

void RightOfWay::Release() {
  if (--claims_ > 0) return;
  const std::lock_guard lock(mutex_);
  released_.notify_all();
}

void RightOfWay::AwaitRelease(Time until) {
  std::unique_lock lock(mutex_);
  released_.wait_until(lock, until, [this] { return claims_ == 0; });
}

void Courtesy::GiveWay() {
  if (!due()) return;
  attentive_ = true;
  const Time start = Clock::now();
  if (!allowance_) allowance_.emplace(start);
  const Time until = start + allowance_->Left(start);
  way_->AwaitRelease(until);
  const Time end = Clock::now();
  allowance_->Spend(end - start);
  if (end >= until) excused_until_ = end + hal::HoldAllowance::kRespite;
}

}  // namespace shunter::cpu
