#pragma once

#include "backends/cuda/problem.h"
#include "backends/cuda/toolbox.h"

namespace shunter::cuda {

// The number of groups follows from the channels of the input and of the filter.
Problem ConvolutionProblem(Toolbox& toolbox, Operands operands, const Window& window);

}  // namespace shunter::cuda
