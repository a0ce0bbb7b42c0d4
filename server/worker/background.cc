#include "server/worker/background.h"

#include "absl/strings/str_cat.h"

namespace shunter::worker {

TaskRunner& Background::RunnerFor(Kind kind) {
  switch (kind) {
    case Kind::kMemory:
      return memory_;
    case Kind::kModules:
      return modules_;
    case Kind::kPrograms:
      return programs_;
    case Kind::kBuckets:
      return buckets_;
    case Kind::kReports:
      return reports_;
    default:
      std::unique_ptr<TaskRunner>& runner = kind == Kind::kFiles ? files_ : plugins_;
      if (!runner) runner = std::make_unique<TaskRunner>(kHostThreads);
      return *runner;
  }
}

Outcome Background::RunWithin(Kind kind, Duration timeout, std::function<absl::Status()> slow,
                              std::shared_ptr<const void> used) {
  const auto outcome = std::make_shared<Eventual<void>>();
  const auto late = std::make_shared<std::atomic<bool>>(false);
  Timer timer = After(timeout, [=] {
    *late = true;
    Settle(*outcome,
           absl::DeadlineExceededError(absl::StrCat(
               "it has not ended after ", timeout / std::chrono::milliseconds(1), " ms")));
  });
  Run(
      kind, [late, slow = std::move(slow)] { return *late ? absl::OkStatus() : slow(); },
      [outcome, timer = std::move(timer),
       used = std::move(used)](const absl::Status& status) mutable {
        timer = nullptr;
        used = nullptr;
        if (outcome->pending()) Settle(*outcome, status);
      });
  return outcome;
}

void Background::Close() {
  plugins_ = nullptr;
  std::vector<std::function<void()>> dropped;
  const std::lock_guard lock(mutex_);
  closing_ = true;
  dropped.swap(due_);
}

void Background::Defer(std::function<void()> continuation) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  due_.push_back(std::move(continuation));
  any_due_ = true;
  wake_();
}

Background::Timer Background::After(Duration delay, std::function<void()> continuation) {
  const std::pair key(now_ + delay, ++last_timer_);
  timers_[key] = std::move(continuation);
  return {nullptr, [this, key](void*) { timers_.erase(key); }};
}

bool Background::Deliver(Time now) {
  now_ = now;
  if (!any_due_ && next_deadline() > now) return false;
  std::vector<std::function<void()>> due;
  {
    const std::lock_guard lock(mutex_);
    any_due_ = false;
    due.swap(due_);
  }
  // Each is let go before the next runs, which may need what it held.
  for (std::function<void()>& continuation : due) std::exchange(continuation, nullptr)();
  while (next_deadline() <= now) timers_.extract(timers_.begin()).mapped()();
  return true;
}

}  // namespace shunter::worker
