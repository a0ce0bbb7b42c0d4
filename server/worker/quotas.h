#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "backends/hal/budget.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// What one tenant has on the device. It outlives its charges.
class Account {
 public:
  explicit Account(const internal::Tenant& tenant)
      : name_(tenant.name().empty() ? "default" : tenant.name()),
        max_unfinished_(tenant.max_unfinished()),
        memory_(tenant.memory_bytes()) {}

  absl::StatusOr<hal::Budget::Charge> TakeMemory(uint64_t bytes);
  uint64_t memory_bytes() const { return memory_.used(); }

 private:
  friend class Quotas;

  const std::string name_;
  const uint32_t max_unfinished_;
  uint32_t unfinished_ = 0;
  hal::Budget memory_;
};

// The tenants' accounts, and the bound on all their unfinished work. For the scheduler thread only.
class Quotas {
 public:
  // Unless another is set.
  static constexpr uint32_t kUsualMaxUnfinished = 1 << 20;

  explicit Quotas(const internal::Start& start);

  // A number that no tenant has means the first.
  Account& Of(uint32_t tenant) { return accounts_[tenant < accounts_.size() ? tenant : 0]; }

  // Counts a submission until Discharge, unless there is no room for it.
  absl::Status Admit(Account& account);
  void Discharge(Account& account);

 private:
  const uint32_t max_unfinished_;
  uint32_t unfinished_ = 0;
  std::deque<Account> accounts_;
};

}  // namespace shunter::worker
