#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "backends/hal/plan.h"
#include "server/module/frame.h"

namespace shunter::module {

// Nothing for a command that has no work at this shape.
using PlannedOperation = absl::StatusOr<std::optional<decltype(hal::Command::operation)>>;

// For a dispatch, a copy, a fill or a library call.
PlannedOperation PlanOperation(const Module& module, Frame& frame, const v1::Command& command);

// Where an indirect dispatch's counts lie.
absl::StatusOr<hal::Range> PlanCounts(Frame& frame, const v1::Dispatch& dispatch);

}  // namespace shunter::module
