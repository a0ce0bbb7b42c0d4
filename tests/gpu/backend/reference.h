// Tensors on the host, and the library calls computed on them in f64.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/hal/plan.h"

namespace shunter::cuda {

// A view, and the bytes of the whole buffer that it lies in.
struct HostTensor {
  hal::View view;
  std::vector<std::byte> bytes;

  double Get(int64_t offset) const;
  void Set(int64_t offset, double value);
};

struct Layout {
  Shape shape;
  // Axes from the outermost. Empty means row-major.
  Shape order;
  // Unused elements after each innermost run, and before the first.
  int64_t gap = 0;
  int64_t offset = 0;
};

// Every element, and every gap, is drawn from a normal distribution.
HostTensor RandomTensor(DataType type, const Layout& layout, double deviation, uint64_t seed);

// In the order of a library call's operands.
using HostOperands = std::array<std::optional<HostTensor>, 5>;

// Each gives the result in row-major order.
std::vector<double> Reference(const hal::Gemm& call, const HostOperands& operands);
std::vector<double> Reference(const hal::Convolution& call, const HostOperands& operands);
std::vector<double> Reference(const hal::Attention& call, const HostOperands& operands);

// Empty if `after` holds `expected` to its type's precision, and its gaps are as in `before`.
std::string Difference(const HostTensor& before, const HostTensor& after,
                       const std::vector<double>& expected);

}  // namespace shunter::cuda
