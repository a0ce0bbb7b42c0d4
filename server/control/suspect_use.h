// What a submission may do with suspect buffers: it may write them, but not read them.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/control/buffer.h"
#include "server/control/call.h"
#include "server/module/module.h"

namespace shunter::control {

// DATA_LOSS if the work reads one of `suspects`, which it names as the worker does. Otherwise, the
// parts of them that it overwrites if it succeeds. `module` is null unless it is a call.
absl::StatusOr<std::vector<Place>> CheckUseOfSuspects(
    const v1::Submission& submission, std::span<const std::shared_ptr<Buffer>> suspects,
    const module::Module* module);

}  // namespace shunter::control
