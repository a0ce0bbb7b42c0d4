// Matrix products on the calling thread alone. The backend's pool spreads the work, so oneDNN never
// starts OpenMP threads of its own.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/level.h"
#include "kernels/cpu/matrix.h"

namespace shunter::cpu {

// sums = a @ b, where `sums` is dense and row-major. No matrix is empty, and in each one stride
// is 1. Element is F16, Bf16, float or double.
template <typename Element>
absl::Status Multiply(Level level, const Matrix<Element>& a, const Matrix<Element>& b,
                      Wide<Element>* sums);

}  // namespace shunter::cpu
