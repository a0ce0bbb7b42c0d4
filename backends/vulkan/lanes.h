#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "backends/hal/device.h"
#include "backends/vulkan/command_cache.h"
#include "backends/vulkan/timer.h"

namespace shunter::vulkan {

// A timeline semaphore per lane, which each ticket raises to its own number. Other lanes wait on
// it, and Poll reads it. Belongs to the scheduler thread.
class Lanes {
 public:
  explicit Lanes(Context& context) : context_(context) {}
  // Waits for all issued work.
  ~Lanes();

  // Given a `wake`, a thread for each lane calls it as tickets end.
  absl::Status Open(VkBuffer patterns, bool plain_replay, const std::function<void()>& wake);

  // What the lane's next Issue will return.
  hal::Ticket next(uint32_t lane) const {
    return {lane, lanes_[lane].retired + lanes_[lane].issued.size() + 1};
  }

  // As in hal::Device. `scratch` is the operations', if they need any.
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations, const Memory* scratch);
  void Poll(std::vector<hal::Completion>& completions);
  void TimeWork(bool on, Allocator& allocator);

 private:
  struct Issued {
    std::vector<hal::Ticket> waits;
    std::vector<CommandCache::Recorded> commands;
    // What it writes of memory that has a Shadow.
    std::vector<hal::Span> shadowed;
    std::optional<Timer::Lap> lap;
  };

  struct Lane {
    Queue& queue;
    Owned<VkSemaphore> progress;
    CommandCache cache;
    // The last ticket that the driver took, and the last that Poll returned.
    uint64_t submitted = 0;
    uint64_t retired = 0;
    // One for each ticket after `retired`.
    std::deque<Issued> issued;
  };

  absl::Status Submit(hal::Ticket ticket, std::span<const hal::Operation> operations,
                      const Memory* scratch);
  // The last ticket that the device has no more to do with.
  uint64_t FindEnded(const Lane& lane);
  void Watch(VkSemaphore progress, const std::function<void()>& wake);

  Context& context_;
  bool timing_ = false;
  // Made when it is first needed.
  std::unique_ptr<Timer> timer_;
  std::deque<Lane> lanes_;
  std::atomic<bool> closing_ = false;
  std::vector<std::thread> watchers_;
};

}  // namespace shunter::vulkan
