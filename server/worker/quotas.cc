#include "server/worker/quotas.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::worker {

absl::StatusOr<hal::Budget::Charge> Account::TakeMemory(uint64_t bytes) {
  absl::StatusOr<hal::Budget::Charge> charge = memory_.Take(bytes);
  if (charge.ok()) return charge;
  return absl::ResourceExhaustedError(
      absl::StrCat("tenant ", Quote(name_), " has ", FormatBytes(memory_.used()),
                   " on the device and no room for ", FormatBytes(bytes), " more; its quota is ",
                   FormatBytes(memory_.limit())));
}

Quotas::Quotas(const internal::Start& start)
    : max_unfinished_(start.max_unfinished() != 0 ? start.max_unfinished() : kUsualMaxUnfinished) {
  for (const internal::Tenant& tenant : start.tenants()) accounts_.emplace_back(tenant);
  if (accounts_.empty()) accounts_.emplace_back(internal::Tenant());
}

absl::Status Quotas::Admit(Account& account) {
  if (account.max_unfinished_ != 0 && account.unfinished_ >= account.max_unfinished_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("tenant ", Quote(account.name_), " has ", account.unfinished_,
                     " unfinished submissions on the device, which is its limit"));
  }
  if (unfinished_ >= max_unfinished_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the device has ", unfinished_, " unfinished submissions and no room for more (",
        account.unfinished_, " are tenant ", Quote(account.name_), "'s; see --max-unfinished)"));
  }
  ++account.unfinished_;
  ++unfinished_;
  return absl::OkStatus();
}

void Quotas::Discharge(Account& account) {
  --account.unfinished_;
  --unfinished_;
}

}  // namespace shunter::worker
