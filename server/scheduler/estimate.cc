#include "server/scheduler/estimate.h"

#include <algorithm>
#include <span>
#include <utility>

namespace shunter::scheduler {

void Estimate::Record(Duration taken) {
  const Duration replaced = std::exchange(runs_[count_++ % kRuns], taken);
  refusals_ = 0;
  if (count_ < kFewestRuns || (count_ > kRuns && std::min(taken, replaced) > value_)) return;
  Duration shortest = Duration::max();
  Duration second = Duration::max();
  for (const Duration run : std::span(runs_).first(std::min<uint64_t>(count_, kRuns))) {
    second = std::min(second, std::max(shortest, run));
    shortest = std::min(shortest, run);
  }
  // A run looks too short if the end of the one before it was seen late.
  value_ = count_ < kRuns ? shortest : second;
}

void Estimate::NoteRefusal() {
  if (++refusals_ == kMostRefusals) *this = {};
}

}  // namespace shunter::scheduler
