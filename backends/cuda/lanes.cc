#include "backends/cuda/lanes.h"

#include <sched.h>

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace shunter::cuda {
namespace {

using std::chrono::microseconds;

// A fault stops the streams without a word, so the driver has to be asked.
constexpr Duration kFaultInterval = microseconds(1000);
constexpr Duration kStreakGap = microseconds(30);
constexpr Duration kRelaySpin = microseconds(100);
// The relay, the scheduler thread and a client each spin on one.
constexpr int kCoresForRelay = 4;

}  // namespace

absl::Status Lanes::Open() {
  lanes_.resize(settings_.copy_lane() + 1);
  if (lanes_.size() > page_->lanes.size()) return absl::InternalError("there are too many lanes");
  for (uint32_t index = 0; index < lanes_.size(); ++index) {
    const bool urgent = index >= settings_.compute_lanes && index < settings_.copy_lane();
    ASSIGN_OR_RETURN(lanes_[index].stream,
                     urgent ? CreateStream(Priority::kHigh) : context_.CreateOrdinaryStream());
  }
  ASSIGN_OR_RETURN(pinned_page_,
                   PinHostMemory(context_, std::as_writable_bytes(std::span(page_->lanes))));
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0 || CPU_COUNT(&cores) >= kCoresForRelay) {
    relay_ =
        std::make_unique<Relay<Job>>(kRelaySpin, [this, bound = false](const Job& job) mutable {
          if (!std::exchange(bound, true)) context_.Bind();
          Start(job);
        });
  }
  return absl::OkStatus();
}

hal::Ticket Lanes::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                         std::span<const hal::Operation> operations, const Manner& manner,
                         bool timed) {
  Lane& chosen = lanes_[lane];
  Job job = {.stream = chosen.stream.get(), .operations = operations, .manner = manner};
  for (const hal::Ticket& wait : waits) {
    const Lane& other = lanes_[wait.lane];
    if (wait.lane == lane || wait.sequence <= other.retired) continue;
    job.waits.push_back({wait, other.events[wait.sequence - other.retired - 1].get()});
  }
  const bool relayed = ShouldRelay(!chosen.events.empty() || !job.waits.empty());
  job.end.event = chosen.events.emplace_back(relayed ? nullptr : TakeEvent()).get();
  job.end.ticket = {lane, chosen.retired + chosen.events.size()};
  if (timed) BeginLap(job);
  if (relayed) {
    relay_->Post(job);
  } else {
    Start(job);
  }
  return job.end.ticket;
}

Event Lanes::TakeEvent() {
  if (spare_events_.empty()) {
    absl::StatusOr<Event> event = CreateEvent();
    if (!event.ok()) Lose(event.status());
    return std::move(event).value_or(nullptr);
  }
  Event event = std::move(spare_events_.back());
  spare_events_.pop_back();
  return event;
}

void Lanes::BeginLap(Job& job) {
  absl::StatusOr<Timer::Lap> lap = timer_.Begin();
  if (!lap.ok()) return;
  job.lap_start = lap->start.get();
  job.lap_end = lap->end.get();
  lanes_[job.end.ticket.lane].laps.emplace_back(job.end.ticket.sequence, *std::move(lap));
}

void Lanes::EndLap(hal::Completion& completion) {
  Lane& lane = lanes_[completion.ticket.lane];
  if (lane.laps.front().first != completion.ticket.sequence) return;
  const auto times = timer_.Read(std::move(lane.laps.front().second), lane.last_lap_end);
  lane.laps.pop_front();
  if (!times || !completion.status.ok()) return;
  completion.times = times;
  lane.last_lap_end = times->second;
}

bool Lanes::ShouldRelay(bool lane_is_busy) {
  if (!relay_) return false;
  if (const Time now = Clock::now(); now - std::exchange(last_issue_, now) > kStreakGap) {
    streak_ = 0;
  } else if (lane_is_busy) {
    streak_ = std::min(streak_ + 1, 2 * settings_.streak_for_relay);
  } else if (streak_ > 0) {
    --streak_;
  }
  return streak_ >= settings_.streak_for_relay || !relay_->idle();
}

void Lanes::Start(const Job& job) {
  if (const absl::Status status = Launch(job); !status.ok()) Lose(status);
}

absl::Status Lanes::Launch(const Job& job) {
  RETURN_IF_ERROR(context_.health());
  // Either way the work waited for has been launched, so no stream is left parked.
  for (const auto& [ticket, event] : job.waits) {
    RETURN_IF_ERROR(event != nullptr
                        ? CUDA_CALL(cuStreamWaitEvent, job.stream, event, 0)
                        : CUDA_CALL(cuStreamWaitValue32, job.stream, ProgressOf(ticket.lane),
                                    static_cast<uint32_t>(ticket.sequence),
                                    CU_STREAM_WAIT_VALUE_GEQ));
  }
  const auto& [ticket, event] = job.end;
  const bool timed = job.lap_start != nullptr;
  if (timed) RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, job.lap_start, job.stream));
  for (const hal::Operation& operation : job.operations) {
    RETURN_IF_ERROR(launcher_(operation, job.manner, job.stream));
  }
  if (timed) RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, job.lap_end, job.stream));
  // From here on the ticket may be returned, and its operations destroyed.
  RETURN_IF_ERROR(CUDA_CALL(cuStreamWriteValue32, job.stream, ProgressOf(ticket.lane),
                            static_cast<uint32_t>(ticket.sequence), 0));
  return event != nullptr ? CUDA_CALL(cuEventRecord, event, job.stream) : absl::OkStatus();
}

CUdeviceptr Lanes::ProgressOf(uint32_t lane) const {
  return pinned_page_->address() + lane * sizeof(Progress);
}

void Lanes::Lose(const absl::Status& cause) {
  // An earlier kernel's fault is the better cause, if there was one.
  context_.Probe();
  context_.Lose(cause);
}

void Lanes::Poll(std::vector<hal::Completion>& completions) {
  const size_t before = completions.size();
  for (uint32_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    while (!lane.events.empty() && FirstHasEnded(index)) {
      completions.push_back({{index, ++lane.retired}, context_.health()});
      if (!lane.laps.empty()) EndLap(completions.back());
      // Kept even after a loss, since a relayed job may still name it.
      if (lane.events.front()) spare_events_.push_back(std::move(lane.events.front()));
      lane.events.pop_front();
    }
  }
  if (completions.size() == before) LookForFault();
}

bool Lanes::FirstHasEnded(uint32_t index) const {
  const Lane& lane = lanes_[index];
  if (!context_.lost()) return page_->lanes[index].sequence != static_cast<uint32_t>(lane.retired);
  // A refused launch leaves earlier kernels running, and their memory must outlast them.
  return (!relay_ || relay_->idle()) &&
         Cu().cuStreamQuery(lane.stream.get()) != CUDA_ERROR_NOT_READY;
}

void Lanes::LookForFault() {
  const Time now = Clock::now();
  if (now < next_look_ || context_.lost()) return;
  next_look_ = now + kFaultInterval;
  for (const Lane& lane : lanes_) {
    if (lane.events.empty()) continue;
    const CUresult result = Cu().cuStreamQuery(lane.stream.get());
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY) continue;
    return context_.Lose(DriverStatus(result, "a kernel failed"));
  }
}

void Lanes::Drain() {
  relay_.reset();
  for (const Lane& lane : lanes_) {
    if (lane.stream != nullptr) Cu().cuStreamSynchronize(lane.stream.get());
  }
}

}  // namespace shunter::cuda
