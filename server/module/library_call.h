// The module format's rules for gemm, convolution and attention.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "backends/hal/plan.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// Checks types, ranks and settings, which do not depend on dimensions.
absl::Status VerifyLibraryCall(const v1::Command& command);

// A command's operands at one shape, by Operand::role. Each lies within its buffer.
using Views = std::map<std::string, hal::View>;

// Checks the shapes, strides and overlaps of a verified call whose `out` is not empty.
absl::StatusOr<decltype(hal::Command::operation)> PlanLibraryCall(const v1::Command& command,
                                                                  Views views);

// Whether two ranges share a byte.
bool Overlap(const hal::Range& a, const hal::Range& b);

}  // namespace shunter::module
