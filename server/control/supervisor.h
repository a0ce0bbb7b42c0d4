#pragma once

#include <atomic>
#include <bitset>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/ipc/load_board.h"
#include "server/control/device.h"
#include "server/module/module.h"

namespace shunter::control {

// The machine's devices, found once at start. Thread-safe after Start.
class Supervisor {
 public:
  // Starts a worker for each device of each of the entries of --devices; `common` holds their other
  // settings. A kind of device may be missing, so long as there is some device.
  absl::Status Start(std::span<const std::string> entries, const internal::Start& common,
                     Device::Recovery recovery = {});

  // Before Start. Workers will then count and time nothing.
  void KeepNoTallies() { keeps_tallies_ = false; }

  // Only its form.
  static absl::Status CheckEntry(const std::string& entry);

  ~Supervisor() { Stop(); }

  // CUDA's GPUs, then Vulkan's, then the CPUs, then emulated GPUs.
  const std::vector<std::unique_ptr<Device>>& devices() const { return devices_; }
  v1::ListDevicesResponse Describe() const;
  // Their UUIDs.
  std::set<std::string> ListGpus() const;

  // The error for an unknown name lists the devices, or says why that kind is missing.
  absl::StatusOr<Device*> Find(std::string_view name) const;
  // The first device that the module has code for.
  absl::StatusOr<Device*> FindFirstFor(const module::Module& module) const;

  // Whether another device is of its kind, so that they can share a module's calls.
  bool HasPeer(const Device& device) const { return has_peer_[device.slot()]; }
  bool has_peers() const { return has_peer_.any(); }
  ipc::LoadBoard& board() const { return *board_; }
  // For a client, which can only read it.
  absl::StatusOr<UniqueFd> ShareBoard() const;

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
  absl::Status StartEntry(internal::Start start);
  // Names the device, and gives it a slot.
  absl::StatusOr<std::unique_ptr<WorkerProcess>> Spawn(internal::Start& start);
  Device::Board BoardOf(uint32_t slot) const;
  void AddMissing(const std::string& target, const absl::Status& reason);
  std::string ListNames() const;
  void ReportReadiness();

  Device::Recovery recovery_;
  UniqueFd board_memory_;
  std::unique_ptr<ipc::LoadBoard> board_;
  uint32_t slots_ = 0;
  bool keeps_tallies_ = true;
  // By slot, with their memory.
  std::map<uint32_t, std::pair<UniqueFd, ipc::Tally>> tallies_;
  // By target: how many names have been given out.
  std::map<std::string, uint32_t> named_;
  // By slot.
  std::bitset<ipc::kMaxDevices> has_peer_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<v1::ListDevicesResponse::Missing> missing_;
  std::atomic<bool> starting_ = false;
  std::atomic<bool> draining_ = false;
  std::mutex listener_mutex_;
  std::function<void(bool)> listener_;
};

}  // namespace shunter::control
