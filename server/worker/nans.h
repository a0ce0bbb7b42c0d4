#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "backends/hal/plan.h"

namespace shunter::worker {

// ABORTED, with its place, if the floating-point tensor has a NaN. `bytes` are those of its range.
absl::Status CheckForNans(const hal::View& tensor, std::span<const std::byte> bytes);

}  // namespace shunter::worker
