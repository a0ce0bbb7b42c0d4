#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "backends/cuda/branches.h"
#include "backends/cuda/operator.h"

namespace shunter::cuda {

// The addresses of one run: its bindings, then its scratch.
using Frame = absl::InlinedVector<CUdeviceptr, 8>;

struct Location {
  static constexpr uint32_t kAbsolute = ~uint32_t{0};

  // The entry of the frame that `offset` is added to, if any.
  uint32_t base = kAbsolute;
  uint64_t offset = 0;
};

struct Step {
  std::string label;
  std::shared_ptr<const Operator> action;
  std::vector<Location> operands;
  Placement placement;
  // Within scratch.
  uint64_t workspace_offset = 0;
  // Zero unless it has been timed.
  double microseconds = 0;
  // Launched first, with no operands. May be null.
  const Operator* prelude = nullptr;
};

// A plan translated for the card. It does not change, so any thread may launch it.
struct Program {
  std::string label;
  std::vector<Step> steps;
  // Workspaces included.
  uint64_t scratch_size = 0;

  absl::Status Launch(const Step& step, const Frame& frame, const Target& target) const;
  // One step after another.
  absl::Status LaunchAll(const Frame& frame, const Target& target) const;
};

}  // namespace shunter::cuda
