#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "base/task_runner.h"
#include "server/control/supervisor.h"

namespace shunter::control {

// Records what every device does, for one caller at a time. Thread-safe.
class Tracer {
 public:
  // Both are called on the tracer's thread, once each and in this order.
  struct Listener {
    std::function<void()> begun;
    // Gets Chrome's JSON.
    std::function<void(absl::StatusOr<std::string>)> ended;
  };

  explicit Tracer(const Supervisor& supervisor) : supervisor_(supervisor) {}
  ~Tracer() { Stop(); }

  // Returns a number for Release, until which no other can start.
  absl::StatusOr<uint64_t> Start(uint32_t milliseconds, Listener listener);
  // Cancels it if it is still recording. Harmless at any time.
  void Release(uint64_t number);

  // Fails any trace, now and later.
  void Stop();

 private:
  absl::StatusOr<std::string> Record(uint64_t number, Duration duration,
                                     const std::function<void()>& begun);

  const Supervisor& supervisor_;
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t last_number_ = 0;
  // 0 if there is none.
  uint64_t current_ = 0;
  absl::Status stopped_;
  TaskRunner runner_{1};
};

}  // namespace shunter::control
