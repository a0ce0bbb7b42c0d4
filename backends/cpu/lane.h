#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backends/cpu/allocator.h"
#include "backends/cpu/node.h"
#include "backends/cpu/thread_pool.h"
#include "backends/hal/device.h"

namespace shunter::cpu {

// An ordered queue of work with a thread and scratch memory of its own. When it is idle, work that
// should be over before that thread could wake is done by the caller of Issue.
class Lane {
 public:
  // All of these outlive the lane.
  struct Shared {
    const hal::DeviceOptions& options;
    const Node& node;
    Allocator& allocator;
    ThreadPool& pool;
  };

  Lane(uint32_t index, const Shared& shared);
  ~Lane();

  // As in hal::Device, and from one thread.
  hal::Ticket Issue(std::span<const hal::Operation> operations);
  void Poll(std::vector<hal::Completion>& completions);

 private:
  struct Work {
    hal::Ticket ticket;
    std::span<const hal::Operation> operations;
  };

  uint64_t scratch_size() const { return scratch_ == nullptr ? 0 : scratch_->size(); }
  bool IsQuick(std::span<const hal::Operation> operations) const;
  void Serve();
  // Called with the lock held, which it lets go of meanwhile.
  void Complete(const Work& work, std::unique_lock<std::mutex>& lock);
  absl::Status Execute(std::span<const hal::Operation> operations);
  absl::Status Execute(const hal::Run& run);

  const uint32_t index_;
  const Shared shared_;
  uint64_t issued_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  // Whoever sets this has `scratch_` until clearing it.
  bool busy_ = false;
  bool stopping_ = false;
  std::unique_ptr<HostMemory> scratch_;
  std::vector<hal::Completion> completions_;
  // Lets Poll pass over the lane without the mutex.
  std::atomic<bool> has_completions_ = false;

  std::thread thread_;
};

}  // namespace shunter::cpu
