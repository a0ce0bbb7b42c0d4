#include "backends/cuda/timer.h"

#include <algorithm>

#include "base/status.h"

namespace shunter::cuda {
namespace {

// The two clocks drift apart, and a distance comes as a float.
constexpr Duration kBaseLifetime = std::chrono::seconds(1);

std::optional<Duration> Distance(const Event& from, const Event& to) {
  float milliseconds = 0;
  if (Cu().cuEventElapsedTime(&milliseconds, from.get(), to.get()) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  return std::chrono::round<Duration>(std::chrono::duration<double, std::milli>(milliseconds));
}

}  // namespace

absl::StatusOr<Timer::Lap> Timer::Begin() {
  if (!base_ || Clock::now() - base_->time > kBaseLifetime) RETURN_IF_ERROR(Calibrate());
  Lap lap = {.base = base_, .issued = Clock::now()};
  ASSIGN_OR_RETURN(lap.start, TakeEvent());
  ASSIGN_OR_RETURN(lap.end, TakeEvent());
  return lap;
}

std::optional<std::pair<Time, Time>> Timer::Read(Lap lap, Time earliest) {
  const std::optional<Duration> offset = Distance(lap.base->event, lap.start);
  const std::optional<Duration> length = Distance(lap.start, lap.end);
  spare_events_.push_back(std::move(lap.start));
  spare_events_.push_back(std::move(lap.end));
  if (!offset || !length) return std::nullopt;
  // The base may have reached the card late. No work starts before its issue, or ends after now.
  const Time now = Clock::now();
  Time& base = lap.base->time;
  base = std::min(std::max(base, lap.issued - *offset), now - *length - *offset);
  const Time start = std::max({base + *offset, lap.issued, earliest});
  return std::pair(start, std::min(start + *length, now));
}

absl::Status Timer::Calibrate() {
  if (!stream_) {
    ASSIGN_OR_RETURN(stream_, CreateStream(Priority::kHigh));
  }
  ASSIGN_OR_RETURN(Event event, CreateEvent(CU_EVENT_DEFAULT));
  RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, event.get(), stream_.get()));
  base_ = std::make_shared<Base>(Base{std::move(event), Clock::now()});
  return absl::OkStatus();
}

absl::StatusOr<Event> Timer::TakeEvent() {
  if (spare_events_.empty()) return CreateEvent(CU_EVENT_DEFAULT);
  Event event = std::move(spare_events_.back());
  spare_events_.pop_back();
  return event;
}

}  // namespace shunter::cuda
