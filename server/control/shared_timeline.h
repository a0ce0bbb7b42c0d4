#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/timeline.h"
#include "server/control/worker.h"

namespace shunter::control {

// A client's timeline. The front has the last word on its value. Each worker that uses it has a
// copy, which that worker's own work raises with no trip through the front; all other changes are
// passed on from here. Values only rise and failures stick, so the copies agree in the end whatever
// the order. Thread-safe.
class SharedTimeline {
 public:
  // Gets the timeline's value, or why the wait failed.
  using Waiter = std::function<void(absl::StatusOr<uint64_t>)>;

  explicit SharedTimeline(uint64_t handle) : handle_(handle) {}
  ~SharedTimeline();

  // What workers call it.
  uint64_t handle() const { return handle_; }

  // Gives the worker a copy, if it has none, ahead of a submission that names the timeline.
  void ShareWith(const std::shared_ptr<Worker>& worker);

  std::optional<absl::Status> Outcome(uint64_t value) const;

  // Records that a submission will signal `value`, which must be above the current one. Settle must
  // follow, with the submission's result and the worker that has applied it to its copy, if any.
  absl::Status Expect(uint64_t value);
  // For a signal that a worker has checked.
  void Expect();
  void Settle(uint64_t value, const absl::Status& result, const Worker* applied_by);
  // As Signal, but does nothing if it has failed or is there already. That work has waited for a
  // value and got it can come to light before the signal does.
  void Reach(uint64_t value, const Worker* applied_by);

  // From the host.
  absl::Status Signal(uint64_t value);
  void Fail(const absl::Status& cause);

  // Calls `waiter` once, perhaps at once. Returns a number for CancelWait.
  uint64_t Wait(uint64_t value, Waiter waiter);
  void CancelWait(uint64_t number);

  // Shows `observer` its state now and after each change, under its lock, until that returns false.
  void Observe(std::function<bool(const Timeline&)> observer);

  // Counts the handles that may signal it, which start at one. With none, it fails once no expected
  // signal is left.
  void AddSignaller();
  void RemoveSignaller();

 private:
  struct Waiting {
    uint64_t value = 0;
    Waiter waiter;
  };
  using Lock = std::unique_lock<std::mutex>;

  absl::Status CheckRises(uint64_t value) const;
  void FailIfAbandoned();
  void Notify();
  void Update(Worker& worker) const;
  // Passes the state on to the workers, then does as Wake.
  void Publish(Lock& lock, const std::vector<Timeline::Waiter>& woken, const Worker* up_to_date);
  // Unlocks, and ends the waits that `woken` names.
  void Wake(Lock& lock, const std::vector<Timeline::Waiter>& woken);

  const uint64_t handle_;
  mutable std::mutex mutex_;
  Timeline timeline_;
  std::vector<std::shared_ptr<Worker>> workers_;
  absl::flat_hash_map<uint64_t, Waiting> waiting_;
  uint64_t last_wait_ = 0;
  size_t expected_ = 0;
  size_t signallers_ = 1;
  std::vector<std::function<bool(const Timeline&)>> observers_;
};

}  // namespace shunter::control
