#pragma once

#include "backends/cuda/problem.h"
#include "backends/cuda/toolbox.h"

namespace shunter::cuda {

Problem AttentionProblem(Toolbox& toolbox, const Operands& operands, double scale, bool causal);

}  // namespace shunter::cuda
