#include "server/control/shared_timeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"

namespace shunter::control {

SharedTimeline::~SharedTimeline() {
  internal::Request request;
  request.set_forget_timeline(handle_);
  for (const auto& worker : workers_) worker->Send(request);
}

void SharedTimeline::ShareWith(const std::shared_ptr<Worker>& worker) {
  const Lock lock(mutex_);
  if (std::ranges::find(workers_, worker) != workers_.end()) return;
  std::erase_if(workers_, [](const auto& old) { return !old->health().ok(); });
  workers_.push_back(worker);
  Update(*worker);
}

std::optional<absl::Status> SharedTimeline::Outcome(uint64_t value) const {
  const Lock lock(mutex_);
  return timeline_.Outcome(value);
}

absl::Status SharedTimeline::CheckRises(uint64_t value) const {
  if (value > timeline_.value()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("timeline ", handle_, " cannot be signalled to ",
                                                 value, ", which is not above its value, ",
                                                 timeline_.value()));
}

absl::Status SharedTimeline::Expect(uint64_t value) {
  const Lock lock(mutex_);
  RETURN_IF_ERROR(CheckRises(value));
  ++expected_;
  return absl::OkStatus();
}

void SharedTimeline::Expect() {
  const Lock lock(mutex_);
  ++expected_;
}

void SharedTimeline::Settle(uint64_t value, const absl::Status& result, const Worker* applied_by) {
  Lock lock(mutex_);
  const bool abandoned = --expected_ == 0 && signallers_ == 0;
  Publish(lock, result.ok() ? timeline_.Advance(value) : timeline_.Fail(result), applied_by);
  if (abandoned) FailIfAbandoned();
}

void SharedTimeline::Reach(uint64_t value, const Worker* applied_by) {
  Lock lock(mutex_);
  if (!timeline_.Outcome(value)) Publish(lock, timeline_.Advance(value), applied_by);
}

absl::Status SharedTimeline::Signal(uint64_t value) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(timeline_.failure());
  RETURN_IF_ERROR(CheckRises(value));
  Publish(lock, timeline_.Advance(value), nullptr);
  return absl::OkStatus();
}

void SharedTimeline::Fail(const absl::Status& cause) {
  Lock lock(mutex_);
  Publish(lock, timeline_.Fail(cause), nullptr);
}

uint64_t SharedTimeline::Wait(uint64_t value, Waiter waiter) {
  Lock lock(mutex_);
  const uint64_t number = ++last_wait_;
  waiting_[number] = {value, std::move(waiter)};
  if (timeline_.Outcome(value)) {
    Wake(lock, {number});
  } else {
    timeline_.AddWaiter(value, number);
  }
  return number;
}

void SharedTimeline::CancelWait(uint64_t number) {
  Lock lock(mutex_);
  const auto node = waiting_.extract(number);
  if (!node) return;
  timeline_.RemoveWaiter(node.mapped().value, number);
  lock.unlock();
  node.mapped().waiter(absl::CancelledError("the wait was cancelled"));
}

void SharedTimeline::Observe(std::function<bool(const Timeline&)> observer) {
  const Lock lock(mutex_);
  observers_.push_back(std::move(observer));
  Notify();
}

void SharedTimeline::Notify() {
  std::erase_if(observers_, [&](const auto& observer) { return !observer(timeline_); });
}

void SharedTimeline::AddSignaller() {
  const Lock lock(mutex_);
  ++signallers_;
}

void SharedTimeline::RemoveSignaller() {
  Lock lock(mutex_);
  --signallers_;
  lock.unlock();
  FailIfAbandoned();
}

void SharedTimeline::FailIfAbandoned() {
  Lock lock(mutex_);
  if (expected_ > 0 || signallers_ > 0) return;
  const absl::Status cause = absl::CancelledError(
      absl::StrCat("timeline ", handle_, " was released at ", timeline_.value()));
  Publish(lock, timeline_.Fail(cause), nullptr);
}

void SharedTimeline::Update(Worker& worker) const {
  internal::Request request;
  internal::UpdateTimeline& update = *request.mutable_update_timeline();
  update.set_handle(handle_);
  update.set_value(timeline_.value());
  if (!timeline_.failure().ok()) ipc::ToMessage(timeline_.failure(), *update.mutable_failure());
  worker.Send(request);
}

void SharedTimeline::Publish(Lock& lock, const std::vector<Timeline::Waiter>& woken,
                             const Worker* up_to_date) {
  for (const auto& worker : workers_) {
    if (worker.get() != up_to_date) Update(*worker);
  }
  Notify();
  Wake(lock, woken);
}

void SharedTimeline::Wake(Lock& lock, const std::vector<Timeline::Waiter>& woken) {
  std::vector<std::pair<Waiter, absl::StatusOr<uint64_t>>> results;
  for (const uint64_t number : woken) {
    Waiting waiting = std::move(waiting_.extract(number).mapped());
    auto& result = results.emplace_back(std::move(waiting.waiter), timeline_.value()).second;
    if (waiting.value > timeline_.value()) result = timeline_.failure();
  }
  lock.unlock();
  for (auto& [waiter, result] : results) waiter(std::move(result));
}

}  // namespace shunter::control
