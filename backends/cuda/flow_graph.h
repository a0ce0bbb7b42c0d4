// A hal::Flow as one graph of conditional nodes:
//
//   copy the state in ─► begin ─► while ( switch on the stage ) ─► copy the state out
//
// Each branch of the switch is a stage's steps and then a kernel that applies the flow's rule. A
// stage that may follow itself has a loop of its own there, so that its passes skip the switch.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/cuda/byte_mover.h"
#include "backends/cuda/kernel.h"
#include "backends/cuda/program.h"
#include "backends/hal/device.h"

namespace shunter::cuda {

// Those of flow.ptx.
struct FlowKernels {
  static absl::StatusOr<std::unique_ptr<FlowKernels>> Load(const Card& card);

  Module module;
  Function begin;
  Function enter;
  Function advance;
};

// What a flow keeps on the card while it runs, since the host's memory is slow to reach.
struct FlowRegisters {
  hal::Flow::State state;
  // When the slice ends, on the card's clock.
  uint64_t deadline = 0;
};

// A flow with addresses in place of spans, and no scratch yet.
struct FlowLayout {
  struct Stage {
    // Null if it runs nothing.
    const Program* program = nullptr;
    Frame bindings;
    CUdeviceptr condition = 0;
    // Zero if there is no condition.
    uint32_t condition_size = 0;
    uint32_t next = 0;
    uint32_t otherwise = 0;
    // Null unless the condition is a loop's.
    CUdeviceptr passes = 0;
    bool repeats = false;
    int64_t cap = 0;
  };

  std::vector<Stage> stages;
  CUdeviceptr state = 0;
  CUdeviceptr registers = 0;
};

struct FlowGraph {
  // Slow, and for the thread that has Purpose::kRecord. `stream` is idle. Fails if a stage has work
  // that a conditional node cannot hold.
  static absl::StatusOr<FlowGraph> Record(const Context& context, const FlowKernels& kernels,
                                          const ByteMover& byte_mover, const FlowLayout& layout,
                                          CUdeviceptr scratch, CUstream stream);

  Graph graph;
  GraphExec executable;
};

}  // namespace shunter::cuda
