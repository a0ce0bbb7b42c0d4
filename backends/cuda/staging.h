// Makes a whole gemm or convolution out of a library kernel that does only the core of it.
#pragma once

#include <functional>
#include <string>

#include "backends/cuda/jit.h"
#include "backends/cuda/problem.h"

namespace shunter::cuda {

// The operands of a core that computes the product alone.
Operands WithoutEpilogue(Operands operands);

using CoreBuilder = std::function<Candidates(const Operands& core, const std::string& wanted)>;

// A family that copies into those inputs of `core` that are temporary, runs a candidate of
// `build`, and then does whatever `whole` has that `core` lacks.
Family Staged(std::string name, int tier, Jit& jit, const Operands& whole, const Operands& core,
              CoreBuilder build);

// For a product with no terms.
Family EpilogueOnly(Jit& jit, const Operands& whole);

}  // namespace shunter::cuda
