#include "server/control/tracer.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/activity.h"
#include "server/control/chrome_trace.h"
#include "server/control/limits.h"

namespace shunter::control {

absl::StatusOr<uint64_t> Tracer::Start(uint32_t milliseconds, Listener listener) {
  if (milliseconds < 1 || milliseconds > kMaxTraceMilliseconds) {
    return absl::InvalidArgumentError(
        absl::StrCat("a trace lasts from 1 to ", kMaxTraceMilliseconds, " ms, not ", milliseconds));
  }
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(stopped_);
  if (current_ != 0) return absl::FailedPreconditionError("another trace is under way");
  current_ = ++last_number_;
  runner_.Post([this, number = current_, milliseconds, listener = std::move(listener)] {
    listener.ended(Record(number, std::chrono::milliseconds(milliseconds), listener.begun));
  });
  return current_;
}

void Tracer::Release(uint64_t number) {
  const std::lock_guard lock(mutex_);
  if (current_ == number) current_ = 0;
  changed_.notify_one();
}

void Tracer::Stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = absl::UnavailableError("the daemon is shutting down");
  changed_.notify_one();
}

absl::StatusOr<std::string> Tracer::Record(uint64_t number, Duration duration,
                                           const std::function<void()>& begun) {
  constexpr Duration kPatienceForRecords = std::chrono::seconds(10);
  std::vector<DeviceActivity> devices = ListWorkers(supervisor_);
  const Time start = Clock::now();
  internal::Request request;
  request.set_start_trace(kMaxTraceRecords);
  for (const DeviceActivity& device : devices) device.worker->Send(request);
  begun();

  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, duration, [&] { return current_ != number || !stopped_.ok(); });
  const absl::Status outcome =
      current_ == number ? stopped_ : absl::CancelledError("the trace was cancelled");
  lock.unlock();

  request.set_end_trace(true);
  AskWorkers(request, outcome.ok() ? kPatienceForRecords : Duration::zero(), devices);
  RETURN_IF_ERROR(outcome);
  return WriteChromeTrace(devices, start, Clock::now(), kMaxTraceBytes);
}

}  // namespace shunter::control
