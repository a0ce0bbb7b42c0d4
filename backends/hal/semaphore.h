#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"

namespace shunter::hal {

// A driver's rising 64-bit value, which another process holds too. Only the host waits on it and
// raises it: no issued work ever does. One thread uses it at a time.
class Semaphore {
 public:
  // The value that stands for failure. It releases every wait.
  static constexpr uint64_t kFailed = UINT64_MAX;

  virtual ~Semaphore() = default;

  // Its value, once that is at least `value` or `patience` has passed.
  virtual absl::StatusOr<uint64_t> Wait(uint64_t value, Duration patience) = 0;

  // Does nothing if it is there already. Quick.
  virtual absl::Status Raise(uint64_t value) = 0;
};

struct SharedSemaphore {
  std::unique_ptr<Semaphore> semaphore;
  // Absent if it was imported.
  UniqueFd fd;
};

}  // namespace shunter::hal
