#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "server/control/staging.h"
#include "server/control/worker.h"
#include "server/control/worker_process.h"
#include "server/module/module.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::control {

// A device's present worker, and the staging memory shared with it.
struct Link {
  std::shared_ptr<Worker> worker;
  std::shared_ptr<Staging> staging;
};

// A device as the front sees it: a name that stays, and a worker that is replaced when it dies.
// Thread-safe.
class Device {
 public:
  // The LoadBoard's memory, and the device's place in it. Both outlive the device.
  struct Board {
    int fd;
    std::atomic<uint32_t>& load;
  };

  // `process` has said `hello`. `changed` is called, from any thread, when readiness has changed.
  Device(internal::Start start, std::unique_ptr<WorkerProcess> process,
         const internal::Hello& hello, Board board, std::function<void()> changed);
  ~Device() { Stop(); }

  const std::string& name() const { return description_.name(); }
  const std::string& target() const { return description_.target(); }
  bool CanRun(const module::Module& module) const { return module.RunsOn(target(), runs_onnx_); }
  // Whether it is a GPU emulated on the CPU.
  bool software() const { return software_; }
  bool SameKindAs(const Device& other) const {
    return target() == other.target() && software_ == other.software_;
  }
  // All that does not change.
  const v1::Device& description() const { return description_; }
  uint32_t slot() const { return start_.slot(); }
  v1::Device Describe() const;
  uint64_t restarts() const;

  // UNAVAILABLE while there is no worker.
  absl::StatusOr<Link> link() const;

  // Ends the worker for good, failing its work. For one thread only.
  void Stop();

 private:
  void Supervise();
  // Returns once the worker has gone, and its work has been failed.
  void Serve(std::unique_lock<std::mutex>& lock);
  bool Replace(std::unique_lock<std::mutex>& lock);

  const internal::Start start_;
  const Board board_;
  const std::function<void()> changed_;
  const bool software_;
  v1::Device description_;
  const bool runs_onnx_;

  mutable std::mutex mutex_;
  std::condition_variable state_changed_;
  // Null between one worker and the next. Only the supervising thread changes it.
  std::unique_ptr<WorkerProcess> process_;
  absl::StatusOr<Link> link_;
  uint64_t restarts_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shunter::control
