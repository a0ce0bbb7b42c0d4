#include "backends/cuda/executable.h"

#include "backends/cuda/memory.h"

namespace shunter::cuda {

PlanExecutable::PlanExecutable(const Context& context, Recorder& recorder, Program program,
                               hal::Scratch::Claim claim, bool overlap)
    : Executable(program.scratch_size),
      context_(context),
      recorder_(recorder),
      program_(std::move(program)),
      claim_(std::move(claim)),
      overlap_(overlap) {}

void PlanExecutable::KeepGraphs(size_t slots, size_t capacity) {
  while (graphs_.size() < slots) graphs_.emplace_back(context_, program_, recorder_, capacity);
}

absl::Status PlanExecutable::Launch(std::span<const hal::Span> bindings, uint32_t slot,
                                    CUdeviceptr scratch, CUstream stream) {
  Frame frame;
  for (const hal::Span& binding : bindings) frame.push_back(AddressOf(binding));
  frame.push_back(scratch);
  if (!graphs_.empty()) return graphs_[slot].Launch(frame, stream);
  ++recorder_.counts.stepwise;
  return program_.LaunchAll(frame, {.stream = stream, .overlap = overlap_});
}

}  // namespace shunter::cuda
