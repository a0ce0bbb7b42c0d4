#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/control/device.h"
#include "server/module/module.h"

namespace shunter::control {

// The machine's devices, found once at start. Thread-safe after Start.
class Supervisor {
 public:
  // Starts a worker for each device of each target; `common` holds their other settings. Fails only
  // if there is no device at all.
  absl::Status Start(std::span<const std::string> targets, const internal::Start& common);

  ~Supervisor() { Stop(); }

  // CUDA's GPUs, then Vulkan's, then the CPUs, then emulated GPUs.
  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  v1::ListDevicesResponse Describe() const;

  // The error for an unknown name lists the devices, or says why that kind is missing.
  absl::StatusOr<Device*> Find(std::string_view name) const;
  // Find, or for an empty name the first device that the module has code for.
  absl::StatusOr<Device*> Choose(std::string_view name, const module::Module& module) const;

  // Whether every device has a worker, nothing is starting, and Drain has not been called.
  bool ready() const;
  void SetStarting(bool starting);
  // Tells `listener` of readiness now, and after each change until it is replaced.
  void ListenForReadiness(std::function<void(bool)> listener);

  // Becomes unready, and waits up to `patience` for the workers to answer all that they have.
  void Drain(Duration patience);
  // Ends the workers, failing what is left.
  void Stop();

 private:
  absl::Status StartTarget(internal::Start start);
  void AddMissing(const std::string& target, const absl::Status& reason);
  std::string ListNames() const;
  void ReportReadiness();

  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<v1::ListDevicesResponse::Missing> missing_;
  std::atomic<bool> starting_ = false;
  std::atomic<bool> draining_ = false;
  std::mutex listener_mutex_;
  std::function<void(bool)> listener_;
};

}  // namespace shunter::control
