#include "server/control/admission.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {

absl::StatusOr<int32_t> Admission::GrantPriority(uint32_t number, int32_t priority) const {
  if (priority < -kMaxPriority || priority > kMaxPriority) {
    return absl::InvalidArgumentError(
        absl::StrCat("priority ", priority, " is outside ", -kMaxPriority, " to ", kMaxPriority));
  }
  const TenantSettings& settings = tenant(number);
  if (priority <= settings.max_priority || priority == 0) {
    return std::min(priority, settings.max_priority);
  }
  return absl::PermissionDeniedError(absl::StrCat("priority ", priority, " is above tenant ",
                                                  Quote(settings.name), "'s limit of ",
                                                  settings.max_priority));
}

absl::Status Admission::CheckOpen() const {
  return closed_ ? absl::UnavailableError("the daemon is shutting down") : absl::OkStatus();
}

absl::StatusOr<Admission::Ticket> Admission::Enter() {
  // Counted first, so that a drain which has closed the door sees whoever got through.
  ++inside_;
  Ticket ticket(&inside_);
  RETURN_IF_ERROR(CheckOpen());
  return ticket;
}

}  // namespace shunter::control
