#include "base/timeline.h"

#include <iterator>

namespace shunter {

std::optional<absl::Status> Timeline::Outcome(uint64_t value) const {
  if (value <= value_) return absl::OkStatus();
  if (!failure_.ok()) return failure_;
  return std::nullopt;
}

std::vector<Timeline::Waiter> Timeline::WaitersUpTo(uint64_t value) const {
  std::vector<Waiter> found;
  for (const auto& [awaited, waiter] : waiters_) {
    if (awaited > value) break;
    found.push_back(waiter);
  }
  return found;
}

std::vector<Timeline::Waiter> Timeline::Advance(uint64_t value) {
  if (Outcome(value)) return {};
  value_ = value;
  return TakeWaitersUpTo(value);
}

std::vector<Timeline::Waiter> Timeline::Confirm(uint64_t value) {
  if (value > value_) value_ = value;
  return TakeWaitersUpTo(value_);
}

std::vector<Timeline::Waiter> Timeline::Fail(absl::Status cause) {
  if (failure_.ok()) failure_ = std::move(cause);
  return TakeWaitersUpTo(UINT64_MAX);
}

std::vector<Timeline::Waiter> Timeline::TakeWaitersUpTo(uint64_t value) {
  std::vector<Waiter> taken = WaitersUpTo(value);
  waiters_.erase(waiters_.begin(), std::next(waiters_.begin(), std::ssize(taken)));
  return taken;
}

}  // namespace shunter
