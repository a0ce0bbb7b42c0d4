#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "backends/hal/device.h"
#include "server/scheduler/submission.h"

namespace shunter::scheduler {

// What each of a device's hardware queues holds, and which should take the next piece of work.
class Lanes {
 public:
  // Work cannot be reordered or cancelled once issued, so a lane holds only enough to stay busy
  // while the host learns that one piece has ended. Without chaining it holds one, as
  // a model lane always does.
  static constexpr size_t kChainedDepth = 4;

  explicit Lanes(const hal::Capabilities& capabilities);

  // The lane for work of this kind, or nothing if it must wait for room. `previous` is the lane of
  // its queue's unfinished work. `producers` is the issued work that it must follow, with its
  // queue's own last. Compute work gets an urgent lane if and only if `urgent`.
  std::optional<uint32_t> Choose(WorkKind kind, bool urgent, std::optional<uint32_t> previous,
                                 std::span<const SubmissionId> producers) const;

  void Add(uint32_t lane, SubmissionId id) {
    held_[lane].push_back(id);
    ++count_;
  }
  // Removes the lane's oldest work, which is the next to end.
  SubmissionId TakeOldest(uint32_t lane);

  bool busy() const { return count_ > 0; }
  uint32_t copy_lane() const { return copy_lane_; }

 private:
  std::optional<uint32_t> FindFreeModelLane() const;
  uint32_t ChooseCompute(bool urgent, std::optional<uint32_t> previous,
                         std::span<const SubmissionId> producers) const;

  const size_t depth_;
  const uint32_t first_urgent_;
  const uint32_t copy_lane_;
  std::vector<std::deque<SubmissionId>> held_;
  size_t count_ = 0;
};

}  // namespace shunter::scheduler
