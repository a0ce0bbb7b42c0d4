#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/status.h"

namespace shunter {

// A 64-bit value that only rises, with a sticky failure, that can be waited on before its producer
// exists. Waiters are numbers that mean something to the owner. Not thread-safe.
class Timeline {
 public:
  using Waiter = uint64_t;

  uint64_t value() const { return value_; }
  const absl::Status& failure() const { return failure_; }

  // How a wait for `value` ends, or nothing if it goes on. Values reached before a failure stay
  // good.
  std::optional<absl::Status> Outcome(uint64_t value) const;

  // For a value with no outcome yet.
  void AddWaiter(uint64_t value, Waiter waiter) { waiters_.emplace(value, waiter); }
  void RemoveWaiter(uint64_t value, Waiter waiter) { waiters_.erase({value, waiter}); }
  std::vector<Waiter> WaitersUpTo(uint64_t value) const;

  // Rises to `value`, unless already there or failed. Removes and returns the waiters released.
  std::vector<Waiter> Advance(uint64_t value);

  // As Advance, even after a failure: for a copy, when the original reached `value` first.
  std::vector<Waiter> Confirm(uint64_t value);

  // Fails every wait above the current value, now and later. The first cause is kept. Removes and
  // returns the waiters.
  std::vector<Waiter> Fail(absl::Status cause);

 private:
  std::vector<Waiter> TakeWaitersUpTo(uint64_t value);

  uint64_t value_ = 0;
  absl::Status failure_;
  std::set<std::pair<uint64_t, Waiter>> waiters_;
};

}  // namespace shunter
