#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/executable.h"
#include "backends/cuda/flow_graph.h"
#include "backends/cuda/memory.h"

namespace shunter::cuda {

// The result of PrepareFlow. It has a graph for the shared slot of scratch, and records another in
// the background for each lane that it meets with a block of its own.
class FlowExecutable final : public Executable {
 public:
  // All of these outlive the flow.
  struct Shared {
    const Context& context;
    const FlowKernels& kernels;
    const ByteMover& byte_mover;
    Recorder& recorder;
    const hal::Scratch& scratch;
    // By slot.
    std::span<const std::unique_ptr<Arena>> arenas;
  };

  static absl::StatusOr<std::unique_ptr<FlowExecutable>> Create(const hal::Flow& flow,
                                                                const Shared& shared,
                                                                Allocator& allocator);
  FlowExecutable(const Shared& shared, FlowLayout layout, std::unique_ptr<Memory> registers);
  // Waits for recordings in progress.
  ~FlowExecutable() override;

  bool SuitsOwnSlot(uint32_t lane) override;
  absl::Status Launch(std::span<const hal::Span> bindings, const Manner& manner,
                      CUdeviceptr scratch, CUstream stream) override;

 private:
  struct Slot {
    // A recording that fails is not tried again.
    bool tried = false;
    std::future<absl::Status> recording;
    // The recorder's thread has it while `recording` is valid.
    FlowGraph graph;
  };

  void StartRecording(uint32_t slot);

  const Shared shared_;
  const FlowLayout layout_;
  const std::unique_ptr<Memory> registers_;
  std::vector<Slot> slots_;
};

}  // namespace shunter::cuda
