#pragma once

#include <coroutine>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "backends/hal/device.h"
#include "server/worker/eventual.h"
#include "server/worker/task.h"

namespace shunter::worker {

// Drives a Task that gives the device its work a step at a time, and between steps may wait for the
// host. The task starts at the first TakeStep, so work that is still waiting holds nothing. For the
// scheduler thread only.
//
//   TakeStep ──► the step ends well ──► last()? ── no ──► Ended ──► ready, now or later ──┐
//      ▲──────────────────────────────────────────────────────────────────────────────────┘
class Steps : public std::enable_shared_from_this<Steps> {
 public:
  // None of these comes from within TakeStep.
  struct Hooks {
    // There is a step to take.
    std::function<void()> ready;
    // The task has returned. This may destroy the Steps.
    std::function<void(const absl::Status&)> conclude;
    // A wait that has a name is over. May be null.
    std::function<void(const std::string&)> waited;
  };

  explicit Steps(Hooks hooks) : hooks_(std::move(hooks)) {}
  void Own(Task task) { task_ = std::move(task); }

  // They stay valid until Ended. The first step is empty if the task has to wait before it has one.
  std::span<const hal::Operation> TakeStep();
  // The step that was taken ends the work, so Ended is not to be called.
  bool last() const { return taken_ && last_; }
  void Ended();
  // In place of TakeStep, for a task that has no steps.
  void Start() { Drive(task_.handle()); }

  // What the step is, or else what the task waits for. It may be empty.
  const std::string& doing() const { return doing_; }
  bool on_device() const { return taken_; }

  // For the task to await. It does not go on after the last step, or after one that fails.
  auto Issue(std::span<const hal::Operation> operations, bool last, std::string label) {
    struct Awaiter : std::suspend_always {
      explicit Awaiter(Steps& steps) : steps(steps) {}
      void await_suspend(std::coroutine_handle<> task) const { steps.issuer_ = task; }
      Steps& steps;
    };
    operations_ = operations;
    last_ = last;
    doing_ = std::move(label);
    return Awaiter(*this);
  }

  // Likewise; it gives the result. That must not be set from within a call of the scheduler's.
  template <typename T>
  auto Await(std::shared_ptr<Eventual<T>> eventual, std::string what = {}) {
    doing_ = std::move(what);
    return Wait<T>(*this, std::move(eventual));
  }

 private:
  template <typename T>
  class Wait {
   public:
    Wait(Steps& steps, std::shared_ptr<Eventual<T>> eventual)
        : steps_(steps), eventual_(std::move(eventual)) {}

    bool await_ready() const { return !eventual_->pending(); }
    void await_suspend(std::coroutine_handle<> task) const {
      eventual_->Then([weak = steps_.weak_from_this(), task](const auto& /*result*/) {
        if (const std::shared_ptr<Steps> steps = weak.lock()) steps->EndWait(task);
      });
    }
    typename Eventual<T>::Result await_resume() const { return eventual_->result(); }

   private:
    Steps& steps_;
    std::shared_ptr<Eventual<T>> eventual_;
  };

  void EndWait(std::coroutine_handle<> task);
  void Drive(std::coroutine_handle<> task);
  void Announce();

  const Hooks hooks_;
  Task task_;
  bool started_ = false;
  // A step is on the device, and whether it is the task's own and not an empty one.
  bool issued_ = false;
  bool taken_ = false;
  // Set while the task awaits a step.
  std::coroutine_handle<> issuer_;
  std::span<const hal::Operation> operations_;
  bool last_ = false;
  std::string doing_;
};

}  // namespace shunter::worker
