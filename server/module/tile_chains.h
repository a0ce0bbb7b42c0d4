#pragma once

#include "absl/status/status.h"
#include "backends/hal/plan.h"

namespace shunter::module {

// Finds the plan's chains, and moves into Space::kTile each scratch buffer that one chain alone
// uses, a tile at a time. Scratch has yet to be laid out: each buffer has an index of its own.
absl::Status ChainTiles(hal::Plan& plan);

}  // namespace shunter::module
