#include "backends/cuda/lanes.h"

#include "base/status.h"

namespace shunter::cuda {

absl::Status Lanes::Open(uint32_t count) {
  lanes_.resize(count);
  for (Lane& lane : lanes_) {
    ASSIGN_OR_RETURN(lane.stream, CreateStream());
  }
  return absl::OkStatus();
}

hal::Ticket Lanes::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                         absl::FunctionRef<absl::Status(CUstream)> launch) {
  Lane& chosen = lanes_[lane];
  absl::StatusOr<Event> event = Start(chosen, waits, launch);
  if (!event.ok()) {
    // An earlier kernel's fault is the better cause, if there was one.
    context_.Probe();
    context_.Lose(event.status());
  }
  chosen.events.push_back(std::move(event).value_or(nullptr));
  return {lane, chosen.retired + chosen.events.size()};
}

absl::StatusOr<Event> Lanes::Start(Lane& lane, std::span<const hal::Ticket> waits,
                                   absl::FunctionRef<absl::Status(CUstream)> launch) {
  RETURN_IF_ERROR(context_.health());
  for (const hal::Ticket& wait : waits) {
    const Lane& other = lanes_[wait.lane];
    if (&other == &lane || wait.sequence <= other.retired) continue;
    RETURN_IF_ERROR(CUDA_CALL(cuStreamWaitEvent, lane.stream.get(),
                              other.events[wait.sequence - other.retired - 1].get(), 0));
  }
  RETURN_IF_ERROR(launch(lane.stream.get()));
  Event event;
  if (spare_events_.empty()) {
    ASSIGN_OR_RETURN(event, CreateEvent());
  } else {
    event = std::move(spare_events_.back());
    spare_events_.pop_back();
  }
  RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, event.get(), lane.stream.get()));
  return event;
}

void Lanes::Poll(std::vector<hal::Completion>& completions) {
  for (uint32_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    while (!lane.events.empty() && FirstHasEnded(lane)) {
      completions.push_back({{index, ++lane.retired}, context_.health()});
      if (!context_.lost()) spare_events_.push_back(std::move(lane.events.front()));
      lane.events.pop_front();
    }
  }
}

bool Lanes::FirstHasEnded(const Lane& lane) {
  // A refused launch leaves earlier kernels running, and their memory must outlast them.
  if (context_.lost()) return Cu().cuStreamQuery(lane.stream.get()) != CUDA_ERROR_NOT_READY;
  const CUresult result = Cu().cuEventQuery(lane.events.front().get());
  if (result == CUDA_ERROR_NOT_READY) return false;
  if (result != CUDA_SUCCESS) context_.Lose(DriverStatus(result, "a kernel failed"));
  return true;
}

void Lanes::Drain() {
  for (const Lane& lane : lanes_) {
    if (lane.stream != nullptr) Cu().cuStreamSynchronize(lane.stream.get());
  }
}

}  // namespace shunter::cuda
