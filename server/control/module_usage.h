#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/control/tenant.h"

namespace shunter::control {

// The bytes of the modules that each tenant has named or holds. A module counts once for each
// tenant that has a claim on it. Not thread-safe, but for the two calls about names.
class ModuleUsage {
 public:
  void SetTenants(std::vector<TenantSettings> tenants) { tenants_ = std::move(tenants); }

  // As the store records it: empty for tenant 0.
  std::string OwnerName(uint32_t tenant) const;
  // Tenant 0 if no other has that name.
  uint32_t NumberOf(const std::string& owner) const;

  // Whether the tenant can take a claim on `id` as it gives up one on `replaced`, if not empty.
  absl::Status Check(uint32_t tenant, const std::string& id, uint64_t bytes,
                     const std::string& replaced) const;
  void Add(uint32_t tenant, const std::string& id, uint64_t bytes);
  void Remove(uint32_t tenant, const std::string& id, size_t count = 1);

 private:
  struct Claims {
    uint64_t bytes = 0;
    size_t count = 0;
  };

  std::vector<TenantSettings> tenants_ = {TenantSettings()};
  // By tenant, and then by id.
  std::map<uint32_t, std::map<std::string, Claims>> claims_;
};

}  // namespace shunter::control
