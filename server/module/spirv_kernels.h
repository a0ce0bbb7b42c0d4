// The checks that stand between a module's SPIR-V and a driver, which takes it on trust.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"
#include "server/module/module.h"

namespace shunter::module {

// For each kernel, those of its SPIR-V forms, in order.
using SpirvInterfaces = std::vector<std::vector<hal::SpirvInterface>>;

// Validates all of a module's SPIR-V, and matches each dispatch's arguments with its bindings and
// push constants. Opening a module leaves this out, so that the front never runs the validator.
absl::StatusOr<SpirvInterfaces> CheckSpirvKernels(const Module& module);

}  // namespace shunter::module
