#pragma once

#include <memory>

#include "backends/cuda/kernel.h"
#include "backends/hal/plan.h"

namespace shunter::cuda {

// Checks the dispatch against the kernel, which outlives the result. The operands are the buffer
// arguments, in order.
absl::StatusOr<std::shared_ptr<Operator>> MakeDispatch(const Kernel& kernel,
                                                       const hal::Dispatch& dispatch);

}  // namespace shunter::cuda
