#pragma once

#include <memory>

#include "backends/cuda/jit.h"
#include "backends/cuda/operands.h"

namespace shunter::cuda {

// out = activation(left + bias + addend), for any strides. All but `out` may be absent, and any
// may be `out` itself.
absl::StatusOr<std::shared_ptr<Operator>> MakeElementwise(Jit& jit, const Operands& operands);

}  // namespace shunter::cuda
