#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/task_runner.h"
#include "server/control/gpu_watch.h"
#include "server/control/session.h"

namespace shunter::control {

// The JSON behind the status page and `shunter top`, of one trust domain. docs/monitoring.md has
// its form. Thread-safe.
class Overview {
 public:
  // In each list. The busiest are kept.
  static constexpr size_t kMaxRows = 256;

  using ListSessions = std::function<std::vector<std::shared_ptr<Session>>()>;

  // `gpus` may be null.
  Overview(Services services, std::string domain, std::shared_ptr<GpuWatch> gpus,
           ListSessions list_sessions)
      : services_(services),
        domain_(std::move(domain)),
        gpus_(std::move(gpus)),
        list_sessions_(std::move(list_sessions)) {}

  // It asks the workers and NVML, so it may block for a second or two.
  std::string Read();
  // Likewise, on a thread of its own.
  void ReadLater(std::function<void(std::string)> done);

 private:
  std::string Write() const;

  const Services services_;
  const std::string domain_;
  const std::shared_ptr<GpuWatch> gpus_;
  const ListSessions list_sessions_;
  const Time started_ = Clock::now();
  std::mutex mutex_;
  std::string latest_;
  Time fresh_until_;
  TaskRunner thread_{1};
};

}  // namespace shunter::control
