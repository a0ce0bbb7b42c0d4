#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "backends/cpu/right_of_way.h"

namespace shunter::cpu {

// Helper threads, one per core, that join in the loops of other threads. A caller works on its own
// loop too, so it finishes even while every helper is held up in another. Thread-safe.
class ThreadPool {
 public:
  struct Placement {
    // Called first on each helper, with its number.
    std::function<void(size_t)> pin = [](size_t) {};
    // Whether the calling thread is on that helper's core.
    std::function<bool(size_t)> shares_core = [](size_t) { return false; };
  };

  // Called with disjoint ranges, from `begin` up to `end`.
  using Body = absl::FunctionRef<absl::Status(uint64_t begin, uint64_t end)>;

  ThreadPool(size_t cores, Placement placement);
  ~ThreadPool();

  // The most threads that work on one loop.
  size_t width() const { return width_; }

  // Covers 0 up to `count`. After a failure no more ranges start, and the first is returned. A loop
  // of one step wakes nobody.
  absl::Status ParallelFor(uint64_t count, Body body);
  // Likewise. Whenever `courtesy` is due the helpers leave, and the caller gives way.
  absl::Status ParallelFor(uint64_t count, Body body, Courtesy& courtesy);

 private:
  struct Loop;

  struct Helper {
    std::condition_variable woken;
    bool asleep = false;
    bool busy = false;
    std::thread thread;
  };

  void Help(size_t number, Helper& self);
  // These two return when no range is left, or it is time to give way.
  void Share(Loop& loop);
  void Work(Loop& loop);

  const size_t width_;
  const Placement placement_;
  std::mutex mutex_;
  std::condition_variable helper_left_;
  std::vector<Loop*> loops_;
  // Counts the loops posted, so that a helper can watch for one without the mutex.
  std::atomic<uint64_t> posted_ = 0;
  bool stopping_ = false;
  std::deque<Helper> helpers_;
};

}  // namespace shunter::cpu
