#pragma once

#include <span>

#include "clients/cpp/connection.h"

namespace shunter::client::internal {

// Whether a wait has used up a timeout. A poll has none to use up.
inline bool Stalled(const absl::Status& status, const Patience& patience) {
  return absl::IsDeadlineExceeded(status) && patience.timeout && patience.timeout->count() > 0;
}

// `status`, and then what the daemon says holds up the first of `points` that is not reached. It
// gives up on that after a second.
absl::Status Explain(const absl::Status& status, Connection& connection,
                     std::span<const ipc::StepPoint> points, const Patience& patience);

}  // namespace shunter::client::internal
