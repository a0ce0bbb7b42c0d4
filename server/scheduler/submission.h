// All that the scheduler knows of a submission. The work itself stays with the scheduler's owner.
#pragma once

#include <cstdint>
#include <tuple>

#include "absl/container/inlined_vector.h"
#include "base/clock.h"

namespace shunter::scheduler {

using SubmissionId = uint64_t;
using QueueId = uint64_t;
using TimelineId = uint64_t;

// Of a ready submission: highest priority first, then the longest ready.
using Rank = std::tuple<int32_t, uint64_t>;

struct Point {
  TimelineId timeline = 0;
  uint64_t value = 0;
};

using Points = absl::InlinedVector<Point, 2>;

enum class WorkKind {
  // Only waits and signals.
  kNone,
  kCompute,
  // Fit for the copy lane.
  kCopy,
  // For a model lane. It is submitted as kCompute, and found to be this when it is prepared.
  kModel,
};

struct Submission {
  SubmissionId id = 0;
  QueueId queue = 0;
  int32_t priority = 0;
  WorkKind kind = WorkKind::kNone;
  Points waits;
  Points signals;
  // It fails if it has not been issued by then.
  Time deadline = kNever;
  // It goes to its lanes a step at a time. That is found when it is prepared.
  bool in_steps = false;
  uint32_t tenant = 0;
  // It fails without starting once it cannot be expected to end by then.
  Time end_by = kNever;
  // When it was first ready. The scheduler sets it.
  Time ready = kNever;
};

}  // namespace shunter::scheduler
