#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/clock.h"
#include "inference/grpc_service.pb.h"

namespace shunter::serving {

// A model's counts and times, as Triton reports them. Thread-safe.
class Statistics {
 public:
  // How one request ran.
  struct Execution {
    Duration queued = {};
    Duration computing = {};
    // Of the batch that it was in, without padding. 0 if it had no batch axis or ran alone.
    uint64_t rows = 0;
    // Exactly one request of each batch has this.
    bool first = true;
  };

  void CountSuccess(uint64_t rows, Duration taken, const Execution& execution);
  void CountFailure(Duration taken);
  void Reset();

  // Whether its last run took well under a millisecond, and hardly had to wait.
  bool cheap() const { return cheap_; }

  // All but the name and the version.
  inference::ModelStatistics Read() const;

 private:
  std::atomic<bool> cheap_ = false;
  mutable std::mutex mutex_;
  inference::ModelStatistics totals_;
};

}  // namespace shunter::serving
