// How busy each device is, in a page that workers write and that the front and local clients read.
// It only steers calls, so a wrong figure can cost time but never a result.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace shunter::ipc {

inline constexpr uint32_t kMaxDevices = 64;

// The page is kMaxDevices of these.
struct alignas(64) LoadSlot {
  // What the front writes when the device's worker has died.
  static constexpr uint32_t kDown = UINT32_MAX;

  // Written by the worker: unfinished calls that have no queue, and queues' work on the device.
  std::atomic<uint32_t> load;
};

// A device that holds a call's module.
struct Replica {
  uint32_t slot = 0;
  uint32_t load = 0;
  // An input of the call is in its memory.
  bool has_data = false;
};

// The place of the least loaded of one or more. Among equals it is one with the data, or else the
// first, so that a lone caller keeps to one device's warm caches.
size_t ChooseReplica(std::span<const Replica> replicas);

// One process's view of the page. Thread-safe.
class LoadBoard {
 public:
  struct Unclaim {
    void operator()(std::atomic<uint32_t>* claims) const { --*claims; }
  };
  // Counts a call against a device from the moment it is chosen, which is before the worker can.
  // It must not outlive the board.
  using Claim = std::unique_ptr<std::atomic<uint32_t>, Unclaim>;

  static absl::StatusOr<UniqueFd> CreateMemory();
  static absl::StatusOr<std::unique_ptr<LoadBoard>> Open(int fd, Mapping::Access access);

  explicit LoadBoard(Mapping page) : page_(std::move(page)) {}

  LoadSlot& slot(uint32_t number) const;
  std::atomic<uint32_t>& published(uint32_t number) const { return slot(number).load; }
  // With this process's claims.
  uint32_t LoadOf(uint32_t slot) const;

  // Fills in the loads, and gives the place of the replica that it has claimed.
  size_t Choose(std::span<Replica> replicas, Claim& claim);

 private:
  const Mapping page_;
  std::mutex choosing_;
  std::array<std::atomic<uint32_t>, kMaxDevices> claims_ = {};
};

}  // namespace shunter::ipc
