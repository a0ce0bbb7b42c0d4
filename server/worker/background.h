#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/task_runner.h"
#include "server/worker/eventual.h"

namespace shunter::worker {

// Keeps slow work, and slow destructors, off the scheduler thread, and brings the results back.
class Background {
 public:
  // Memory has its own thread so that a transfer never waits behind algorithm tuning, and so that a
  // release comes before the allocation that follows it. A module's load has one too, and so do
  // programs that no call is waiting for. Plug-ins and files can hang, so each has many. Reports
  // are wanted most when all else is stuck.
  enum class Kind { kMemory, kModules, kPrograms, kBuckets, kReports, kPlugins, kFiles };
  // Of each of those two. One that is overdue is replaced, as far as the second allows.
  static constexpr int kHostThreads = 16;
  static constexpr int kMaxHostThreads = 272;

  // Work that lacks memory.
  struct Plea {
    // At least so many. Zero if what it lacks may not be the device's memory.
    uint64_t bytes = 0;
    // It is a module's load.
    bool loads = false;
    // The serial of the module that it is for, or 0.
    uint64_t module = 0;
    // Runs it again. The outcome is Needing if it still lacks memory. Otherwise the plea is over.
    std::function<Outcome()> attempt;
    // Ends it with its last failure.
    std::function<void()> give_up;
  };
  struct Line {
    std::function<void(Plea)> join;
    std::function<bool()> busy;
  };
  // Letting it go cancels it.
  using Timer = std::shared_ptr<void>;

  // `wake` makes the scheduler thread call Deliver.
  Background(std::function<void()> wake, Line line)
      : wake_(std::move(wake)), line_(std::move(line)) {}

  // Runs `slow` on another thread, then `then` with its result from Deliver.
  template <typename Slow, typename Then>
  void Run(Kind kind, Slow slow, Then then) {
    RunnerFor(kind).Post([this, slow = std::move(slow), then = std::move(then)]() mutable {
      Defer([result = slow(), then = std::move(then)]() mutable { then(std::move(result)); });
    });
  }

  // As Run, for work that takes the device's memory: `bytes` of it, or 0 if that is not known yet.
  // If it lacks some, it joins the line. `module` is as in a Plea.
  template <typename Slow, typename Then>
  void Insist(Kind kind, uint64_t bytes, const Slow& slow, const Then& then, uint64_t module = 0) {
    const auto failure = std::make_shared<absl::Status>();
    const auto attempt = [=, this] {
      const auto outcome = std::make_shared<Eventual<void>>();
      // Not a const copy, which would be left behind for the other thread to destroy.
      Run(kind, slow, [failure, outcome, then = then](auto&& result) {
        *failure = absl::IsResourceExhausted(result.status()) ? result.status() : absl::OkStatus();
        if (failure->ok()) then(std::forward<decltype(result)>(result));
        Settle(*outcome, *failure);
      });
      return outcome;
    };
    Plead({bytes, kind == Kind::kModules, module, attempt, [=] { then(*failure); }});
  }
  // Tells Insist that work which has failed needs at least so many bytes of the device's memory.
  static absl::Status Needing(uint64_t bytes, absl::Status status);
  // Zero unless it is Needing.
  static uint64_t NeedOf(const absl::Status& status);
  // As a need: the work is not worth any relief.
  static constexpr uint64_t kOptional = UINT64_MAX;

  // For plug-ins and files. The outcome is DEADLINE_EXCEEDED if `slow` takes longer, though it runs
  // on, and `overdue` counts it meanwhile. It never starts once the outcome is set or let go.
  // `used` is held for as long as it might run, and let go on the scheduler thread.
  Outcome RunWithin(Kind kind, Duration timeout, std::function<absl::Status()> slow,
                    std::shared_ptr<const void> used, std::shared_ptr<int> overdue = nullptr);

  // Shares `object`, to be destroyed on a thread of that kind. It must not outlive this.
  template <typename T>
  std::shared_ptr<T> Share(std::unique_ptr<T> object, Kind kind = Kind::kMemory) {
    return {object.release(), [this, &runner = RunnerFor(kind)](T* unused) {
              runner.Post([this, unused] {
                std::default_delete<T>()(unused);
                // So that the metrics show it, which they do after a step that has had work.
                Defer([] {});
              });
            }};
  }

  // Has the next Deliver call it. From any thread.
  void Defer(std::function<void()> continuation);
  // Has Deliver call it after that time, counted from the last.
  Timer After(Duration delay, std::function<void()> continuation);
  // As Deliver last had it.
  Time now() const { return now_; }
  Time next_deadline() const { return timers_.empty() ? kNever : timers_.begin()->first.first; }

  // Runs the continuations that are due. Returns whether there were any.
  bool Deliver(Time now);

  // Waits for plug-ins, and drops every continuation from now on.
  void Close();
  // Waits for running tasks.
  ~Background() { Close(); }

 private:
  // The threads of plug-ins and files start at their first use, which is on the scheduler thread.
  TaskRunner& RunnerFor(Kind kind);
  void Plead(Plea plea);

  const std::function<void()> wake_;
  const Line line_;
  std::map<std::pair<Time, uint64_t>, std::function<void()>> timers_;
  uint64_t last_timer_ = 0;
  Time now_;
  std::map<Kind, int> overdue_;

  std::mutex mutex_;
  std::vector<std::function<void()>> due_;
  // Spares the scheduler thread the lock on most turns.
  std::atomic<bool> any_due_ = false;
  bool closing_ = false;
  // Destroyed last, since the others' tasks post to it.
  TaskRunner memory_{1};
  std::unique_ptr<TaskRunner> files_;
  std::unique_ptr<TaskRunner> plugins_;
  TaskRunner modules_{1};
  TaskRunner programs_{2};
  TaskRunner buckets_{1};
  TaskRunner reports_{1};
};

}  // namespace shunter::worker
