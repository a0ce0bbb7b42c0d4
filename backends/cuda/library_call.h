// A plan's gemm, convolution and attention commands, as problems for the tuner.
#pragma once

#include <array>
#include <optional>

#include "backends/cuda/problem.h"
#include "backends/cuda/toolbox.h"
#include "backends/hal/plan.h"

namespace shunter::cuda {

// In Slot order.
using Views = std::array<std::optional<hal::View>, kSlots>;

bool IsLibraryCall(const hal::Command& command);

// `command` is a library call.
Views ViewsOf(const hal::Command& command);
absl::StatusOr<Problem> ProblemOf(Toolbox& toolbox, const hal::Plan& plan,
                                  const hal::Command& command);

}  // namespace shunter::cuda
