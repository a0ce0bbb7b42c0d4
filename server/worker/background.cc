#include "server/worker/background.h"

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace shunter::worker {
namespace {

constexpr char kNeed[] = "shunter/need";

// Whichever thread claims it has `slow`. All else belongs to the scheduler thread.
struct TimedJob {
  // False if it has started, or was dropped before.
  bool Drop() {
    if (claimed.exchange(true)) return false;
    Release();
    return true;
  }

  void Release() {
    slow = nullptr;
    used = nullptr;
    timer = nullptr;
  }

  std::atomic<bool> claimed = false;
  std::function<absl::Status()> slow;
  std::shared_ptr<const void> used;
  Background::Timer timer;
  bool overdue = false;
  Eventual<void> outcome;
};

}  // namespace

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

void Background::Plead(Plea plea) {
  // A load would take the room that is being made for those in the line.
  if (plea.loads && line_.busy()) return line_.join(std::move(plea));
  const Outcome first = plea.attempt();
  first->Then([this, plea = std::move(plea)](const Eventual<void>::Result& result) {
    if (result.ok()) return;
    Plea failed = plea;
    failed.bytes = std::max(plea.bytes, NeedOf(result.status()));
    line_.join(std::move(failed));
  });
}

absl::Status Background::Needing(uint64_t bytes, absl::Status status) {
  // Named, since Clang cannot link to the constructor that GCC has built for a temporary.
  const std::string need = absl::StrCat(std::max<uint64_t>(bytes, 1));
  status.SetPayload(kNeed, absl::Cord(need));
  return status;
}

uint64_t Background::NeedOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kNeed);
  uint64_t bytes = 0;
  return payload && absl::SimpleAtoi(std::string(*payload), &bytes) ? bytes : 0;
}

Outcome Background::RunWithin(Kind kind, Duration timeout, std::function<absl::Status()> slow,
                              std::shared_ptr<const void> used, std::shared_ptr<int> overdue) {
  const auto job = std::make_shared<TimedJob>();
  job->slow = std::move(slow);
  job->used = std::move(used);
  const auto count = [this, kind, overdue = std::move(overdue)](int change) {
    if (overdue) *overdue += change;
    const int wanted = std::min(kHostThreads + (overdue_[kind] += change), kMaxHostThreads);
    if (RunnerFor(kind).threads() < wanted) RunnerFor(kind).AddThread();
  };
  job->timer = After(timeout, [=] {
    job->overdue = !job->Drop();
    if (job->overdue) count(1);
    Settle(job->outcome, absl::DeadlineExceededError(absl::StrCat(
                             job->overdue ? "it has not ended after " : "no thread was free for ",
                             timeout / std::chrono::milliseconds(1), " ms")));
  });
  Run(
      kind, [job] { return job->claimed.exchange(true) ? absl::CancelledError() : job->slow(); },
      [job, count](const absl::Status& status) {
        if (job->overdue) count(-1);
        job->Release();
        if (job->outcome.pending()) Settle(job->outcome, status);
      });
  return {&job->outcome, [job](Eventual<void>* /*outcome*/) { job->Drop(); }};
}

void Background::Close() {
  plugins_ = nullptr;
  std::exchange(timers_, {}).clear();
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
