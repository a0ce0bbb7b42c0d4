#pragma once

#include "backends/cuda/problem.h"
#include "backends/cuda/toolbox.h"

namespace shunter::cuda {

Problem GemmProblem(Toolbox& toolbox, Operands operands, double alpha);

}  // namespace shunter::cuda
