#include "backends/cuda/flow.h"

#include <algorithm>
#include <cstddef>

#include "backends/cuda/log.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

FlowLayout::Stage LayOutStage(const hal::Flow::Stage& stage, CUdeviceptr registers) {
  FlowLayout::Stage result = {
      .next = stage.next, .otherwise = stage.otherwise, .repeats = stage.repeats, .cap = stage.cap};
  if (stage.run.executable != nullptr) {
    result.program = &static_cast<const PlanExecutable&>(*stage.run.executable).program();
    for (const hal::Span& binding : stage.run.bindings) {
      result.bindings.push_back(AddressOf(binding));
    }
  }
  if (!stage.condition) return result;
  result.condition = AddressOf(*stage.condition);
  result.condition_size = stage.condition->size;
  if (stage.loop) {
    result.passes =
        registers + offsetof(FlowRegisters, state.passes) + *stage.loop * sizeof(int64_t);
  }
  return result;
}

uint64_t MostScratchOf(const FlowLayout& layout) {
  uint64_t most = 0;
  for (const FlowLayout::Stage& stage : layout.stages) {
    if (stage.program != nullptr) most = std::max(most, stage.program->scratch_size);
  }
  return most;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FlowExecutable>> FlowExecutable::Create(const hal::Flow& flow,
                                                                       const Shared& shared,
                                                                       Allocator& allocator) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> registers, allocator.Allocate(sizeof(FlowRegisters)));
  FlowLayout layout = {.state = AddressOf(flow.state), .registers = registers->address()};
  for (const hal::Flow::Stage& stage : flow.stages) {
    layout.stages.push_back(LayOutStage(stage, layout.registers));
  }
  auto result = std::make_unique<FlowExecutable>(shared, std::move(layout), std::move(registers));
  result->StartRecording(hal::Scratch::kSharedSlot);
  RETURN_IF_ERROR(result->slots_[hal::Scratch::kSharedSlot].recording.get());
  return result;
}

FlowExecutable::FlowExecutable(const Shared& shared, FlowLayout layout,
                               std::unique_ptr<Memory> registers)
    : Executable(MostScratchOf(layout)),
      shared_(shared),
      layout_(std::move(layout)),
      registers_(std::move(registers)),
      slots_(shared.arenas.size()) {}

FlowExecutable::~FlowExecutable() {
  for (const Slot& slot : slots_) {
    if (slot.recording.valid()) slot.recording.wait();
  }
  shared_.context.Bind();
}

void FlowExecutable::StartRecording(uint32_t slot) {
  auto task = std::make_shared<std::packaged_task<absl::Status()>>([this, slot]() -> absl::Status {
    shared_.context.Bind();
    ASSIGN_OR_RETURN(
        slots_[slot].graph,
        FlowGraph::Record(shared_.context, shared_.kernels, shared_.byte_mover, layout_,
                          shared_.arenas[slot]->address(), shared_.recorder.ordinary.record.get()));
    return absl::OkStatus();
  });
  slots_[slot].tried = true;
  slots_[slot].recording = task->get_future();
  shared_.recorder.thread.Post([task] { (*task)(); });
}

bool FlowExecutable::SuitsOwnSlot(uint32_t lane) {
  if (scratch_size() == 0) return true;
  Slot& slot = slots_[hal::Scratch::SlotOf(lane)];
  if (!slot.tried && shared_.scratch.Own(lane, scratch_size()) != nullptr) {
    StartRecording(hal::Scratch::SlotOf(lane));
  }
  if (slot.recording.valid()) {
    if (slot.recording.wait_for(Duration::zero()) != std::future_status::ready) return false;
    if (const absl::Status status = slot.recording.get(); !status.ok()) {
      LogDetail("a flow keeps to the shared scratch: " + status.ToString());
    }
  }
  return slot.graph.executable != nullptr;
}

absl::Status FlowExecutable::Launch(std::span<const hal::Span> /*bindings*/, const Manner& manner,
                                    CUdeviceptr /*scratch*/, CUstream stream) {
  const FlowGraph& graph =
      slots_[scratch_size() == 0 ? hal::Scratch::kSharedSlot : manner.slot].graph;
  return CUDA_CALL(cuGraphLaunch, graph.executable.get(), stream);
}

}  // namespace shunter::cuda
