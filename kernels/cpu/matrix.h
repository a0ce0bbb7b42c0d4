#pragma once

#include <cstdint>

#include "kernels/cpu/level.h"

namespace shunter::cpu {

// Strides count elements.
template <typename Element>
struct Matrix {
  const Element* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  const Element& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }

  // Not empty, and within this matrix.
  Matrix Block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {&at(row, column), height, width, row_stride, column_stride};
  }
};

// sums += a @ b, where `sums` is dense and row-major. oneDNN has no f64 product for CPUs.
void MultiplyAdd(Level level, const Matrix<double>& a, const Matrix<double>& b, double* sums);

}  // namespace shunter::cpu
