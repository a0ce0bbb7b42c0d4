#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/branches.h"
#include "backends/hal/scratch.h"

namespace shunter::cuda {

// The backend's fixed numbers. Tests change them to reach rare paths.
struct Settings {
  uint32_t compute_lanes = 4;
  // Besides those, if the device is to have any.
  uint32_t urgent_lanes = 4;
  // The longest stretch of several kernels with no yield point. Zero means that there are none.
  Duration yield_spacing = std::chrono::microseconds(35);
  // Where ONNX Runtime has the CUDA provider.
  uint32_t model_lanes = 4;
  // Per executable and slot of scratch.
  size_t most_graphs = 128;
  // Plans of up to this many commands, with no library call, are launched without a graph.
  size_t most_direct_steps = 2;
  // Launches move to a second thread after this many tickets in quick succession.
  uint32_t streak_for_relay = 8;
  uint32_t most_branches = kMostBranches;
  // As in hal::Scratch::Limits.
  uint64_t most_lane_scratch = uint64_t{1} << 30;
  Duration scratch_rest = hal::Scratch::Limits().rest;

  uint32_t copy_lane() const { return compute_lanes + urgent_lanes; }
};

}  // namespace shunter::cuda
