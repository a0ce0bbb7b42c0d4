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

void PlanExecutable::AllowYielding(const YieldPoint& point, Duration spacing) {
  yield_point_ = &point;
  yield_spacing_ = spacing;
}

absl::Status PlanExecutable::Launch(std::span<const hal::Span> bindings, const Manner& manner,
                                    CUdeviceptr scratch, CUstream stream) {
  Frame frame;
  for (const hal::Span& binding : bindings) frame.push_back(AddressOf(binding));
  frame.push_back(scratch);
  Form form = manner.urgent ? Form::kUrgent : Form::kPlain;
  if (yield_point_ != nullptr && manner.expected > yield_spacing_) {
    form = Form::kYielding;
    if (!yielding_)
      yielding_ = WithYieldPoints(program_, *yield_point_, manner.expected, yield_spacing_);
  }
  const Program& program = form == Form::kYielding ? *yielding_ : program_;
  if (capacity_ == 0) {
    ++recorder_.counts.stepwise;
    return program.LaunchAll(frame, {.stream = stream, .overlap = overlap_});
  }
  const Recorder::Streams& streams = manner.urgent ? recorder_.urgent : recorder_.ordinary;
  const auto graphs =
      graphs_.try_emplace({manner.slot, form}, context_, program, recorder_, streams, capacity_)
          .first;
  return graphs->second.Launch(frame, stream);
}

}  // namespace shunter::cuda
