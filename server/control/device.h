#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/ipc/tally.h"
#include "server/control/alarm.h"
#include "server/control/blame.h"
#include "server/control/staging.h"
#include "server/control/survivors.h"
#include "server/control/worker.h"
#include "server/control/worker_process.h"
#include "server/module/module.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::control {

class Device;
class StoredModule;

// A device's present worker, and the staging memory shared with it.
struct Link {
  std::shared_ptr<Worker> worker;
  std::shared_ptr<Staging> staging;
  Device* device = nullptr;
};

// A device as the front sees it: a name that stays, and a worker that is replaced when it dies.
// Thread-safe.
class Device {
 public:
  // The LoadBoard's memory, the device's place in it, and its tally. All outlive the device.
  struct Board {
    int fd;
    std::atomic<uint32_t>& load;
    // Negative and null if workers keep none.
    int tally_fd = -1;
    const ipc::Tally* tally = nullptr;
  };

  struct Recovery {
    // As in DaemonOptions.
    Duration watchdog = {};
    // Gives all the daemon's modules. May be null.
    std::function<std::vector<std::shared_ptr<StoredModule>>()> list_modules;
  };
  using Ready = std::function<void(const absl::StatusOr<Link>&)>;

  // `process` has said `hello`. `changed` is called, from any thread, when readiness has changed.
  Device(internal::Start start, std::unique_ptr<WorkerProcess> process,
         const internal::Hello& hello, Board board, Recovery recovery,
         std::function<void()> changed);
  ~Device() { Stop(); }

  const std::string& name() const { return description_.name(); }
  const std::string& target() const { return description_.target(); }
  bool CanRun(const module::Module& module) const { return module.RunsOn(target(), runs_onnx_); }
  // Whether it is a GPU emulated on the CPU.
  bool software() const { return software_; }
  bool is_gpu() const { return target() != "cpu" && !software_; }
  bool SameKindAs(const Device& other) const {
    return target() == other.target() && software_ == other.software_;
  }
  // All that does not change.
  const v1::Device& description() const { return description_; }
  uint32_t slot() const { return start_.slot(); }
  v1::Device Describe() const;
  uint64_t restarts() const;
  // Null if workers keep none.
  const ipc::Tally* tally() const { return board_.tally; }
  // Over all its workers. It never falls.
  Duration ReadBusyTime() const;

  // UNAVAILABLE while there is no worker.
  absl::StatusOr<Link> link() const;
  // Calls `ready` now if there is a worker, and otherwise when the next has the device's buffers,
  // or at `deadline`, or after the limit on such waits. It must not block.
  void WhenReady(Time deadline, Ready ready) const;
  // Likewise, but blocks.
  absl::StatusOr<Link> AwaitLink() const;

  // FAILED_PRECONDITION while the module is quarantined here.
  absl::Status CheckAdmits(const StoredModule& module) const;
  // Forgets what the module has done.
  void Pardon(const StoredModule& module);

  Survivors& survivors() { return survivors_; }

  // Ends the worker for good, failing its work. For one thread only.
  void Stop();

 private:
  using Modules = std::vector<std::weak_ptr<StoredModule>>;
  struct Waiter {
    Time deadline;
    Ready ready;
  };

  Link LinkToProcess();
  void Supervise();
  // Returns once the worker has gone, and its work has been failed.
  void Serve(std::unique_lock<std::mutex>& lock);
  // Under the lock. Calls wait from now until Publish.
  void Withdraw(const std::string& cause);
  bool Replace(std::unique_lock<std::mutex>& lock);
  // Opens the device again, unless this worker has already died.
  void Publish(const Link& link);
  // On the alarm's thread: the watchdog, the spare, and the waits that have run out.
  void Look();
  // Under the lock.
  void PlanSpare();
  std::string DescribeHang() const;

  // In device_recovery.cc. `fault` is absent if the death came from outside.
  Verdict Investigate(const Worker& worker, std::optional<Fault> fault);
  // One at a time from the back, so that a call's own load never waits behind many.
  void Reload(const std::shared_ptr<Worker>& worker, const std::shared_ptr<Modules>& modules) const;

  const internal::Start start_;
  const Board board_;
  const Recovery recovery_;
  const std::function<void()> changed_;
  const bool software_;
  v1::Device description_;
  const bool runs_onnx_;

  mutable std::mutex mutex_;
  std::condition_variable state_changed_;
  // Null between one worker and the next. Only the supervising thread changes it.
  std::unique_ptr<WorkerProcess> process_;
  // A GPU's next worker. It has loaded the driver and its libraries, but holds nothing on the card.
  std::unique_ptr<WorkerProcess> spare_;
  Time spare_due_ = kNever;
  absl::StatusOr<Link> link_;
  // The present worker is known to be going.
  bool doomed_ = false;
  uint64_t restarts_ = 0;
  mutable Duration busy_time_ = {};
  bool stopping_ = false;
  mutable std::deque<Waiter> waiters_;
  // Set when the watchdog kills the worker.
  std::optional<Flight> overdue_;
  // When the device was last found to have lost its worker, that process was gone, and the next had
  // opened the device.
  Time died_;
  Time exited_;
  Time opened_;
  Blame blame_;
  // Some module has been quarantined at some time.
  std::atomic<bool> has_quarantined_ = false;
  // The modules that the last worker had.
  Modules resident_;

  // These two are the supervising thread's.
  std::set<uint64_t> proven_;
  internal::KeepFlightRecord probation_;

  Survivors survivors_;
  mutable Alarm alarm_{[this] { Look(); }};
  std::thread thread_;
};

}  // namespace shunter::control
