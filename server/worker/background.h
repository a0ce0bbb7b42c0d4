#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/task_runner.h"

namespace shunter::worker {

// Keeps slow work, and slow destructors, off the scheduler thread.
class Background {
 public:
  // Memory has its own thread so that a transfer never waits behind algorithm tuning, and so that a
  // release comes before the allocation that follows it. A module's load has one too, and so do
  // programs that no call is waiting for.
  enum class Kind { kMemory, kModules, kPrograms, kBuckets };

  // `wake` makes the scheduler thread call Deliver.
  explicit Background(std::function<void()> wake) : wake_(std::move(wake)) {}

  // Runs `slow` on another thread, then `then` with its result from Deliver.
  template <typename Slow, typename Then>
  void Run(Kind kind, Slow slow, Then then) {
    TaskRunner& runner = kind == Kind::kMemory     ? memory_
                         : kind == Kind::kModules  ? modules_
                         : kind == Kind::kPrograms ? programs_
                                                   : buckets_;
    runner.Post([this, slow = std::move(slow), then = std::move(then)]() mutable {
      Return([result = slow(), then = std::move(then)]() mutable { then(std::move(result)); });
    });
  }

  // Shares `object`, to be destroyed on the memory thread. It must not outlive this.
  template <typename T>
  std::shared_ptr<T> Share(std::unique_ptr<T> object) {
    return {object.release(),
            [this](T* unused) { memory_.Post([unused] { std::default_delete<T>()(unused); }); }};
  }

  // Runs the continuations that are due. Returns whether there were any.
  bool Deliver();

  // Waits for running tasks, and drops the continuations.
  ~Background();

 private:
  void Return(std::function<void()> continuation);

  const std::function<void()> wake_;
  std::mutex mutex_;
  std::vector<std::function<void()>> due_;
  // Spares the scheduler thread the lock on most turns.
  std::atomic<bool> any_due_ = false;
  bool closing_ = false;
  // Destroyed last, since the others' tasks post to it.
  TaskRunner memory_{1};
  TaskRunner modules_{1};
  TaskRunner programs_{2};
  TaskRunner buckets_{1};
};

}  // namespace shunter::worker
