#pragma once

#include <cstdint>

#include "backends/cuda/byte_mover.h"
#include "backends/cuda/program.h"
#include "backends/cuda/toolbox.h"
#include "backends/cuda/tuner.h"
#include "backends/hal/device.h"

namespace shunter::cuda {

// Chooses an operator for each command, and a branch and a workspace for it to run in.
absl::StatusOr<Program> Translate(const hal::Plan& plan, const hal::Resources& resources,
                                  const ByteMover& byte_mover, Toolbox& toolbox, Tuner& tuner,
                                  uint32_t most_branches);

}  // namespace shunter::cuda
