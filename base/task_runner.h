#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shunter {

// Threads for slow work that must stay off a latency-sensitive thread. Tasks start in the order
// posted. Thread-safe.
class TaskRunner {
 public:
  explicit TaskRunner(int threads = 1);
  // Runs every task already posted, and those that they post.
  ~TaskRunner();

  // The task is destroyed on the thread that runs it, so it can carry something slow to free.
  void Post(std::function<void()> task);

  // Not at the same time as another call of it.
  void AddThread() {
    threads_.emplace_back([this] { Run(); });
  }
  int threads() const { return static_cast<int>(threads_.size()); }

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shunter
