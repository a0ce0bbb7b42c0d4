#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/control/tenant.h"

namespace shunter::control {

// Whether the daemon takes a call, and at what priority. Thread-safe.
class Admission {
 public:
  struct Leave {
    void operator()(std::atomic<uint64_t>* inside) const { --*inside; }
  };
  // A drain waits while one of these exists.
  using Ticket = std::unique_ptr<std::atomic<uint64_t>, Leave>;

  explicit Admission(std::vector<TenantSettings> tenants) : tenants_(std::move(tenants)) {}

  const TenantSettings& tenant(uint32_t number) const { return tenants_.at(number); }

  // The priority that the tenant's work gets if it asks for this one. The default of 0 is lowered
  // for a tenant that may not have it.
  absl::StatusOr<int32_t> GrantPriority(uint32_t number, int32_t priority) const;

  // Both fail with UNAVAILABLE after Close.
  absl::Status CheckOpen() const;
  absl::StatusOr<Ticket> Enter();

  void Close() { closed_ = true; }
  bool empty() const { return inside_ == 0; }

 private:
  const std::vector<TenantSettings> tenants_;
  std::atomic<bool> closed_ = false;
  std::atomic<uint64_t> inside_ = 0;
};

}  // namespace shunter::control
