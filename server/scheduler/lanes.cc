#include "server/scheduler/lanes.h"

namespace shunter::scheduler {

Lanes::Lanes(const hal::Capabilities& capabilities)
    : depth_(capabilities.chains_work ? kChainedDepth : 1),
      first_urgent_(capabilities.compute_lanes - capabilities.urgent_lanes),
      copy_lane_(capabilities.compute_lanes),
      held_(capabilities.compute_lanes + 1 + capabilities.model_lanes) {}

std::optional<uint32_t> Lanes::Choose(WorkKind kind, bool urgent, std::optional<uint32_t> previous,
                                      std::span<const SubmissionId> producers) const {
  if (kind == WorkKind::kModel) return FindFreeModelLane();
  const uint32_t lane =
      kind == WorkKind::kCopy ? copy_lane_ : ChooseCompute(urgent, previous, producers);
  if (held_[lane].size() >= depth_) return std::nullopt;
  return lane;
}

std::optional<uint32_t> Lanes::FindFreeModelLane() const {
  for (uint32_t lane = copy_lane_ + 1; lane < held_.size(); ++lane) {
    if (held_[lane].empty()) return lane;
  }
  return std::nullopt;
}

uint32_t Lanes::ChooseCompute(bool urgent, std::optional<uint32_t> previous,
                              std::span<const SubmissionId> producers) const {
  const uint32_t begin = urgent ? first_urgent_ : 0;
  const uint32_t end = urgent ? copy_lane_ : first_urgent_;
  // Going straight behind a producer costs no event, and no wait that was not there already. Only
  // a queue that has work issued waits for room to do so.
  for (auto producer = producers.rbegin(); producer != producers.rend(); ++producer) {
    for (uint32_t lane = begin; lane < end; ++lane) {
      const std::deque<SubmissionId>& held = held_[lane];
      if (held.empty() || held.back() != *producer) continue;
      if (previous || held.size() < depth_) return lane;
    }
  }
  // The lowest of the least loaded, so that a quiet device reuses one lane's scratch and graphs.
  uint32_t lightest = begin;
  for (uint32_t lane = begin + 1; lane < end; ++lane) {
    if (held_[lane].size() < held_[lightest].size()) lightest = lane;
  }
  // A queue that has to share a lane keeps to the one that it has, and leaves the others.
  const bool stays = previous && *previous >= begin && *previous < end && !held_[lightest].empty();
  return stays ? *previous : lightest;
}

SubmissionId Lanes::TakeOldest(uint32_t lane) {
  const SubmissionId id = held_[lane].front();
  held_[lane].pop_front();
  --count_;
  return id;
}

}  // namespace shunter::scheduler
