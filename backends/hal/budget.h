#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace shunter::hal {

// Counts a device's memory against DeviceOptions::memory_budget. Thread-safe.
class Budget {
  struct Refund {
    void operator()(Budget* budget) const { budget->used_ -= bytes; }
    uint64_t bytes;
  };

 public:
  // Bytes that count until it is destroyed, which is before the budget is.
  using Charge = std::unique_ptr<Budget, Refund>;

  // A `limit` of zero is none.
  explicit Budget(uint64_t limit) : limit_(limit == 0 ? UINT64_MAX : limit) {}

  uint64_t limit() const { return limit_; }
  uint64_t used() const { return used_; }

  // RESOURCE_EXHAUSTED if they do not fit.
  absl::StatusOr<Charge> Take(uint64_t bytes);
  // Makes one of its charges `bytes`, which needs room only for the difference.
  absl::Status Adjust(Charge& charge, uint64_t bytes);

 private:
  const uint64_t limit_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace shunter::hal
