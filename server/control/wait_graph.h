// What unfinished submissions wait for. Pure: it sees only a snapshot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/control/activity.h"

namespace shunter::control {

// It points into the snapshot.
struct Chain {
  struct Step {
    const DeviceActivity* device = nullptr;
    const internal::Activity::Submission* submission = nullptr;
    // What the step before needs it to signal. Null if that one is behind it on a queue.
    const v1::TimelinePoint* point = nullptr;
  };
  enum class End {
    // The last step has started, or needs nothing but the device.
    kWork,
    // Nothing has been submitted to signal `unsignalled`.
    kUnsignalled,
    // The last step is an earlier one again, but a lower signal from elsewhere could free them.
    kLoop,
    // The last step is an earlier one again.
    kCycle,
    // It goes on past the limit on steps.
    kCut,
  };

  std::vector<Step> steps;
  End end = End::kWork;
  const v1::TimelinePoint* unsignalled = nullptr;
};

// Whoever holds a timeline may signal it at any time, so a wait counts as hopeless only if that
// very value is some submission's to signal, and every submission that would meet it is itself
// stuck. A submission that waits for 1 and signals 2 is therefore no cycle.
class WaitGraph {
 public:
  // The snapshot outlives this, and each chain.
  explicit WaitGraph(std::span<const DeviceActivity> snapshot);

  // `point` outlives the chain.
  Chain Follow(const v1::TimelinePoint& point) const;
  // From one of the steps that ListWaiters gives.
  Chain Follow(const Chain::Step& waiter) const;

  // The submissions that are next on their queues, and wait for a timeline.
  std::vector<Chain::Step> ListWaiters() const;

  // Cycles that share no submission, whole. There is one if any submission can never start. Work
  // that merely lies between two members on a queue is left out.
  std::vector<Chain> FindCycles() const;

 private:
  static constexpr size_t kNone = SIZE_MAX;

  struct Node {
    const DeviceActivity* device = nullptr;
    const internal::Activity::Submission* submission = nullptr;
    // On its queue: its neighbours, the first that has not started, and the first that is stuck.
    size_t previous = kNone;
    size_t next = kNone;
    size_t head = kNone;
    size_t first_stuck = kNone;
  };
  // A value, and the node that signals it or waits for it.
  using Use = std::pair<uint64_t, size_t>;
  // Sorted.
  struct Uses {
    std::vector<Use> signals;
    std::vector<Use> waits;
    // The highest signal of those that are not stuck.
    uint64_t hoped = 0;
  };
  struct Edge {
    size_t to = kNone;
    const v1::TimelinePoint* point = nullptr;
  };

  // Each node's place in an order in which they could finish, or kNone. With `helped`, any value
  // that is nobody's to signal comes from outside.
  std::vector<size_t> Simulate(bool helped) const;
  bool stuck(size_t node) const { return helped_[node] == kNone; }
  bool started(size_t node) const { return nodes_[node].submission->started() != 0; }
  size_t FindExactSignaller(uint64_t timeline, uint64_t value) const;
  size_t FindLikeliestSignaller(const v1::TimelinePoint& point) const;
  // What keeps it from starting. For a stuck node it leads to another.
  Edge FindBlocker(size_t node) const;
  Chain Walk(Edge edge, size_t limit) const;

  std::vector<Node> nodes_;
  absl::flat_hash_map<uint64_t, Uses> timelines_;
  std::vector<size_t> alone_;
  std::vector<size_t> helped_;
};

}  // namespace shunter::control
