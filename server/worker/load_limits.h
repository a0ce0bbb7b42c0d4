#pragma once

#include "absl/status/status.h"
#include "backends/hal/device.h"
#include "server/module/module.h"

namespace shunter::worker {

// Fails if one of the module's commands is beyond a limit of the device whatever a call's shape. It
// sees every limit for an entry point with one shape, and otherwise those that a dispatch's
// constants break.
absl::Status CheckLimitsAtLoad(hal::Device& device, const module::Module& module,
                               const hal::Resources& resources);

}  // namespace shunter::worker
