#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "clients/cpp/patience.h"

namespace shunter::client::internal {

// The calls and signals that CUDA streams are yet to send, by the handles that they use. Whatever
// takes one of those away must not overtake them. Thread-safe.
class Deferrals {
 public:
  // In place of a handle, for any module.
  static constexpr uint64_t kModules = 0;

  // It lasts until the result is dropped, which must be before this is.
  std::shared_ptr<void> Add(const std::vector<uint64_t>& handles) {
    const std::lock_guard lock(mutex_);
    const uint64_t number = ++last_;
    for (const uint64_t handle : handles) uses_.emplace(handle, number);
    return {nullptr, [this, handles, number](void*) {
              const std::lock_guard removing(mutex_);
              for (const uint64_t handle : handles) uses_.erase({handle, number});
              changed_.notify_all();
            }};
  }

  // Waits for those that use `handle` now.
  absl::Status Wait(uint64_t handle, const Patience& patience) {
    const uint64_t last = last_;
    return WaitPatiently(patience, "; a CUDA stream has yet to use it", [&](Time deadline) {
      std::unique_lock lock(mutex_);
      return changed_.wait_until(lock, deadline, [&] {
        return uses_.lower_bound({handle, 0}) == uses_.upper_bound({handle, last});
      });
    });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint64_t> last_ = 0;
  // Each is a handle, and the number of what uses it.
  std::set<std::pair<uint64_t, uint64_t>> uses_;
};

}  // namespace shunter::client::internal
