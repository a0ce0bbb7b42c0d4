#include "clients/cpp/timeline_view.h"

#include "clients/cpp/patience.h"
#include "proto/ipc/futex.h"

namespace shunter::client::internal {

absl::StatusOr<TimelineView::Slot> TimelineView::Mirror(uint64_t timeline,
                                                        const Patience& patience) {
  std::unique_lock lock(slots_mutex_);
  if (free_slots_.empty()) free_slots_.push_back(slots_used_++);
  auto number = std::make_shared<uint32_t>(free_slots_.back());
  free_slots_.pop_back();
  lock.unlock();
  const Slot slot(number.get(), [this, number](const uint32_t*) {
    const std::lock_guard freeing(slots_mutex_);
    free_slots_.push_back(*number);
  });
  local::v1::Request request;
  request.mutable_mirror_timeline()->set_timeline(timeline);
  request.mutable_mirror_timeline()->set_slot(*slot);
  RETURN_IF_ERROR(socket_.Call(request, patience).status());
  return slot;
}

bool TimelineView::IsOver(uint32_t slot, uint64_t value) const {
  return page().slots[slot].failed != 0 || page().slots[slot].value >= value || closed_;
}

absl::StatusOr<std::optional<uint64_t>> TimelineView::Wait(const Slot& slot, uint64_t value,
                                                           const Patience& patience) {
  RETURN_IF_ERROR(WaitPatiently(patience, "", [&](Time deadline) {
    const uint32_t changes = page().changes;
    if (!IsOver(*slot, value)) ipc::FutexWait(page().changes, changes, deadline, 1U << *slot % 32);
    return IsOver(*slot, value);
  }));
  const uint64_t reached = page().slots[*slot].value;
  return reached >= value && !closed_ ? std::optional(reached) : std::nullopt;
}

void TimelineView::Then(const Slot& slot, uint64_t value, const std::shared_ptr<void>& wanted,
                        Callback callback) {
  std::unique_lock lock(mutex_);
  if (IsOver(*slot, value)) {
    lock.unlock();
    return callback();
  }
  // A later change raises `changes`, so a thread that is asleep on it needs no telling.
  watches_.push_back({slot, value, wanted, std::move(callback)});
  watched_.notify_one();
  if (!thread_.joinable()) thread_ = std::thread([this] { RunWatches(); });
}

void TimelineView::RunWatches() {
  std::unique_lock lock(mutex_);
  while (!closed_ || !watches_.empty()) {
    watched_.wait(lock, [this] { return closed_ || !watches_.empty(); });
    const uint32_t changes = page().changes;
    std::list<Watch> due;
    for (auto next = watches_.begin(); next != watches_.end();) {
      const auto watch = next++;
      if (IsOver(*watch->slot, watch->value) || watch->wanted.expired()) {
        due.splice(due.end(), watches_, watch);
      }
    }
    const bool more = !watches_.empty();
    lock.unlock();
    for (const Watch& watch : due) watch.callback();
    due.clear();
    // Close cannot change the word, so its wake-up can be missed.
    if (more) ipc::FutexWait(page().changes, changes, Clock::now() + kInterruptInterval);
    lock.lock();
  }
}

void TimelineView::Close() {
  std::call_once(closing_, [this] {
    {
      const std::lock_guard lock(mutex_);
      closed_ = true;
    }
    watched_.notify_one();
    ipc::FutexWake(page().changes);
    if (thread_.joinable()) thread_.join();
  });
}

}  // namespace shunter::client::internal
