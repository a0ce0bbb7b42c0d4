#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/clock.h"

namespace shunter {

// A thread that runs short jobs from one other thread, in order. Unlike a TaskRunner it spins
// between jobs, so that handing one over takes no lock, no allocation and no system call.
template <typename Job>
class Relay {
 public:
  // It sleeps once it has had nothing to do for `spin`.
  Relay(Duration spin, std::function<void(const Job&)> run)
      : spin_(spin), run_(std::move(run)), thread_([this] { Run(); }) {}

  // Runs the jobs already posted.
  ~Relay() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    needed_.notify_one();
    thread_.join();
  }

  // Waits for room if many jobs are unfinished.
  void Post(const Job& job) {
    while (posted_ - known_done_ == slots_.size()) {
      known_done_ = done_;
      if (posted_ - known_done_ == slots_.size()) std::this_thread::yield();
    }
    slots_[posted_ % slots_.size()].job = job;
    ++posted_;
    if (!asleep_.exchange(false)) return;
    const std::lock_guard lock(mutex_);
    needed_.notify_one();
  }

  // If so, all that the jobs did can be seen.
  bool idle() const { return done_ == posted_; }

 private:
  struct alignas(64) Slot {
    Job job;
  };

  void Run() {
    for (uint64_t next = 0; AwaitJob();) {
      for (const uint64_t end = posted_; next < end;) {
        run_(slots_[next % slots_.size()].job);
        done_.store(++next, std::memory_order_release);
      }
    }
  }

  // False if there will be no more.
  bool AwaitJob() {
    if (!idle()) return true;
    for (const Time end = Clock::now() + spin_; Clock::now() < end; Pause()) {
      if (!idle()) return true;
    }
    std::unique_lock lock(mutex_);
    // Set before each look, so that a job posted after the look wakes this thread.
    needed_.wait(lock, [this] {
      asleep_ = true;
      return stopping_ || !idle();
    });
    return !idle();
  }

  std::array<Slot, 64> slots_;
  // Each group of members is on a cache line of its own, and is mostly written by one thread.
  alignas(64) std::atomic<uint64_t> posted_ = 0;
  uint64_t known_done_ = 0;
  std::atomic<bool> asleep_ = false;

  alignas(64) std::atomic<uint64_t> done_ = 0;
  const Duration spin_;
  const std::function<void(const Job&)> run_;
  std::mutex mutex_;
  std::condition_variable needed_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shunter
