#include "server/control/module_usage.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::control {

std::string ModuleUsage::OwnerName(uint32_t tenant) const {
  return tenant == 0 ? "" : tenants_.at(tenant).name;
}

uint32_t ModuleUsage::NumberOf(const std::string& owner) const {
  const auto found = std::ranges::find(tenants_, owner, &TenantSettings::name);
  return found == tenants_.end() ? 0 : found - tenants_.begin();
}

absl::Status ModuleUsage::Check(uint32_t tenant, const std::string& id, uint64_t bytes,
                                const std::string& replaced) const {
  const TenantSettings& settings = tenants_.at(tenant);
  if (settings.module_bytes == 0) return absl::OkStatus();
  uint64_t kept = 0;
  if (const auto own = claims_.find(tenant); own != claims_.end()) {
    if (own->second.contains(id)) return absl::OkStatus();
    for (const auto& [other, claims] : own->second) {
      if (other != replaced || claims.count > 1) kept += claims.bytes;
    }
  }
  if (kept + bytes <= settings.module_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "tenant ", Quote(settings.name), " has ", FormatBytes(kept), " of modules and no room for ",
      FormatBytes(bytes), " more; its quota is ", FormatBytes(settings.module_bytes)));
}

void ModuleUsage::Add(uint32_t tenant, const std::string& id, uint64_t bytes) {
  Claims& claims = claims_[tenant][id];
  claims = {bytes, claims.count + 1};
}

void ModuleUsage::Remove(uint32_t tenant, const std::string& id, size_t count) {
  std::map<std::string, Claims>& own = claims_[tenant];
  const auto found = own.find(id);
  if (found == own.end()) return;
  found->second.count -= std::min(count, found->second.count);
  if (found->second.count == 0) own.erase(found);
}

}  // namespace shunter::control
