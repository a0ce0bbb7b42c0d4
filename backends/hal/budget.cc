#include "backends/hal/budget.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::hal {

absl::StatusOr<Budget::Charge> Budget::Take(uint64_t bytes) {
  uint64_t used = used_;
  do {
    if (bytes > limit_ - used) {
      return absl::ResourceExhaustedError(
          absl::StrCat("needs ", FormatBytes(bytes), "; ", FormatBytes(limit_ - used), " of its ",
                       FormatBytes(limit_), " budget is free (see --memory-budget)"));
    }
  } while (!used_.compare_exchange_weak(used, used + bytes));
  return Charge(this, {bytes});
}

absl::Status Budget::Adjust(Charge& charge, uint64_t bytes) {
  uint64_t& held = charge.get_deleter().bytes;
  if (bytes > held) {
    ASSIGN_OR_RETURN(Charge more, Take(bytes - held));
    more.get_deleter().bytes = 0;
  } else {
    used_ -= held - bytes;
  }
  held = bytes;
  return absl::OkStatus();
}

}  // namespace shunter::hal
