#include "server/worker/semaphores.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/worker/vulkan_driver.h"

namespace shunter::worker {
namespace {

// How soon a watcher notices that it is to stop. Waiting for a second semaphore as well would make
// some drivers spin.
constexpr Duration kWatchInterval = std::chrono::milliseconds(50);

}  // namespace

absl::Status Semaphores::Tie(uint64_t id, const internal::TieSemaphore& request,
                             const UniqueFd& fd) {
  RETURN_IF_ERROR(CheckSameDriver(device_.info(), request.driver()));
  if (ties_.size() >= kMaxTies) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the device has its limit of ", kMaxTies, " shared semaphores"));
  }
  ASSIGN_OR_RETURN(hal::SharedSemaphore shared, device_.ShareSemaphore(fd));
  Tied& tied = ties_[id];
  tied.timeline = request.timeline();
  tied.semaphore = std::move(shared.semaphore);
  if (request.imported()) {
    tied.watcher = std::jthread([this, &tied](const std::stop_token& stop) { Watch(stop, tied); });
  } else {
    PassOut(tied);
  }
  Report(id, {}, std::move(shared.fd));
  return absl::OkStatus();
}

void Semaphores::Untie(uint64_t id) {
  const auto found = ties_.find(id);
  if (found == ties_.end()) return;
  Tied& tied = found->second;
  if (tied.watcher.joinable()) {
    tied.watcher.request_stop();
  } else {
    // A session's end fails its timelines just before this.
    PassOut(tied);
    tied.over = true;
  }
}

void Semaphores::Watch(const std::stop_token& stop, Tied& tied) const {
  while (!stop.stop_requested() && tied.seen != hal::Semaphore::kFailed) {
    const absl::StatusOr<uint64_t> value = tied.semaphore->Wait(tied.seen + 1, kWatchInterval);
    if (!value.ok()) {
      tied.outcome = value.status();
      break;
    }
    if (*value <= tied.seen) continue;
    tied.seen = *value;
    hooks_.wake();
  }
  tied.over = true;
  hooks_.wake();
}

bool Semaphores::Step(Time now, bool behind) {
  waiting_ = false;
  bool changed = false;
  for (auto next = ties_.begin(); next != ties_.end();) {
    auto& [id, tied] = *next;
    // Read first, so that a watcher's last value is not missed.
    const bool over = tied.over;
    if (tied.watcher.joinable() && behind && !over) {
      waiting_ = true;
    } else if (tied.watcher.joinable()) {
      changed = PassIn(id, tied, now) || changed;
    } else if (!over) {
      PassOut(tied);
      changed = changed || tied.over;
    }
    if (!over) {
      ++next;
      continue;
    }
    internal::Reply reply;
    reply.set_id(id);
    if (!tied.outcome.ok()) ipc::ToMessage(tied.outcome, *reply.mutable_status());
    next = ties_.erase(next);
    hooks_.send(std::move(reply), {});
  }
  return changed;
}

bool Semaphores::PassIn(uint64_t id, Tied& tied, Time now) {
  const uint64_t seen = tied.seen;
  if (std::exchange(tied.passed, seen) == seen) return false;
  const Timeline* timeline = executor_.FindTimeline(tied.timeline);
  if (timeline == nullptr || !timeline->failure().ok()) return false;
  internal::Request request;
  internal::UpdateTimeline& update = *request.mutable_update_timeline();
  update.set_handle(tied.timeline);
  internal::Report report;
  internal::Report::Signal& signal = *report.add_signals();
  signal.set_kind(internal::Report::Signal::SETTLED);
  if (seen == hal::Semaphore::kFailed) {
    ipc::ToMessage(absl::AbortedError("the application's semaphore has failed"),
                   *update.mutable_failure());
    *signal.mutable_outcome() = update.failure();
  } else {
    update.set_value(seen);
    signal.set_value(seen);
  }
  Report(id, std::move(report));
  executor_.Handle(std::move(request), now);
  return true;
}

void Semaphores::PassOut(Tied& tied) {
  const Timeline* timeline = executor_.FindTimeline(tied.timeline);
  if (timeline == nullptr) return;
  const uint64_t value = timeline->failure().ok() ? timeline->value() : hal::Semaphore::kFailed;
  if (value <= tied.passed) return;
  tied.passed = value;
  tied.outcome = tied.semaphore->Raise(value);
  if (!tied.outcome.ok()) tied.over = true;
}

void Semaphores::Report(uint64_t id, internal::Report report, UniqueFd fd) const {
  internal::Reply reply;
  reply.set_id(id);
  *reply.mutable_report() = std::move(report);
  hooks_.send(std::move(reply), std::move(fd));
}

}  // namespace shunter::worker
