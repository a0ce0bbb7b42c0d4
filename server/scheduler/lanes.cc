#include "server/scheduler/lanes.h"

#include <algorithm>

namespace shunter::scheduler {

Lanes::Lanes(const hal::Capabilities& capabilities)
    : depth_(capabilities.chains_work ? kChainedDepth : 1),
      copy_lane_(capabilities.compute_lanes),
      held_(capabilities.compute_lanes + 1) {}

std::optional<uint32_t> Lanes::Choose(WorkKind kind, std::optional<uint32_t> previous) const {
  uint32_t lane = 0;
  if (kind == WorkKind::kCopy) {
    lane = copy_lane_;
  } else if (previous && *previous != copy_lane_) {
    lane = *previous;
  } else {
    // The lowest of the least loaded, so that a quiet device reuses one lane's scratch and graphs.
    for (uint32_t other = 1; other < copy_lane_; ++other) {
      if (held_[other].size() < held_[lane].size()) lane = other;
    }
  }
  if (held_[lane].size() >= depth_) return std::nullopt;
  return lane;
}

SubmissionId Lanes::TakeOldest(uint32_t lane) {
  const SubmissionId id = held_[lane].front();
  held_[lane].pop_front();
  return id;
}

bool Lanes::busy() const {
  return std::ranges::any_of(held_, [](const auto& work) { return !work.empty(); });
}

}  // namespace shunter::scheduler
