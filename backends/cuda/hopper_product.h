// The backend's own matrix products, for 16-bit types on sm_90.
//
// Unlike the libraries' kernels they have every epilogue, and they fetch their weights while the
// kernel before them still runs, which is most of the time of a small product.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/problem.h"
#include "backends/cuda/toolbox.h"

namespace shunter::cuda {

// A gemm whose `b` is stored by column. A convolution has a window, and then its input and filter
// keep their own shapes, while the other operands are matrices with a row for each pixel.
struct ProductCall {
  Operands operands;
  double alpha = 1;
  std::optional<Window> window;
};

// Adds the families that suit the call, which may be none.
void AddHopperProducts(Toolbox& toolbox, ProductCall call, std::vector<Family>& families);

}  // namespace shunter::cuda
