#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "backends/hal/device.h"
#include "server/worker/executor.h"

namespace shunter::worker {

// Keeps clients' Vulkan semaphores and the worker's timelines in step, as internal::TieSemaphore
// describes. It is all done on the host, so no queue of the device is parked on a client, and a
// semaphore rises only for work that is known to have succeeded. For the scheduler thread only.
class Semaphores {
 public:
  // Each imported one takes a thread, and each is looked at on every turn.
  static constexpr size_t kMaxTies = 64;

  struct Hooks {
    // To the front. It must not call back.
    std::function<void(internal::Reply, UniqueFd)> send;
    // Called from other threads when Step has something to do.
    std::function<void()> wake;
  };

  Semaphores(hal::Device& device, Executor& executor, Hooks hooks)
      : device_(device), executor_(executor), hooks_(std::move(hooks)) {}

  // `fd` is the one that the request carried, if any. After a failure, the caller replies.
  absl::Status Tie(uint64_t id, const internal::TieSemaphore& request, const UniqueFd& fd);
  void Untie(uint64_t id);

  // Passes on what has changed, and returns whether a timeline has. While the front is `behind`,
  // imported semaphores wait, so that no application can pile up reports.
  bool Step(Time now, bool behind);
  // The last Step left something for the next.
  bool waiting() const { return waiting_; }

 private:
  struct Tied {
    uint64_t timeline = 0;
    std::unique_ptr<hal::Semaphore> semaphore;
    // The last value that was passed on.
    uint64_t passed = 0;
    // For an imported one: what its watcher has seen, and whether that has returned. Until it has,
    // `outcome` is the watcher's.
    std::atomic<uint64_t> seen = 0;
    std::atomic<bool> over = false;
    absl::Status outcome;
    std::jthread watcher;
  };

  void Watch(const std::stop_token& stop, Tied& tied) const;
  bool PassIn(uint64_t id, Tied& tied, Time now);
  void PassOut(Tied& tied);
  void Report(uint64_t id, internal::Report report, UniqueFd fd = {}) const;

  hal::Device& device_;
  Executor& executor_;
  const Hooks hooks_;
  // By the id of its request.
  std::map<uint64_t, Tied> ties_;
  bool waiting_ = false;
};

}  // namespace shunter::worker
