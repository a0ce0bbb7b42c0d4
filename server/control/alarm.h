#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/clock.h"

namespace shunter::control {

// A thread that calls a function at the times that it is set for, and otherwise sleeps.
// Thread-safe.
class Alarm {
 public:
  explicit Alarm(std::function<void()> ring);
  ~Alarm();

  // It rings once, at the earliest time that it has been set for since it last began to.
  void Set(Time time);

 private:
  void Run();

  const std::function<void()> ring_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Time due_ = kNever;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shunter::control
