#include "kernels/cpu/matrix.h"

#include <algorithm>
#include <cstring>

namespace shunter::cpu {
namespace {

// Six rows of two vectors leave room for the operands in sixteen registers.
constexpr int kHeight = 6;
// A panel of this many rows stays in the first-level cache.
constexpr int64_t kDepth = 128;

template <int kVectorBytes>
class Panel {
 public:
  static constexpr int kLanes = kVectorBytes / sizeof(double);
  static constexpr int64_t kWidth = 2 * kLanes;

  // `b` is at most kDepth by kWidth.
  explicit Panel(const Matrix<double>& b) : depth_(b.rows), width_(b.columns) {
    for (int64_t k = 0; k < depth_; ++k) {
      for (int j = 0; j < kWidth; ++j) rows_[k][j] = j < width_ ? b.at(k, j) : 0;
    }
  }

  // `a` has at most kHeight rows.
  void MultiplyAdd(const Matrix<double>& a, double* sums, int64_t sums_stride) const {
    // Missing rows repeat the last, so that the inner loop has a fixed shape.
    const double* from[kHeight];
    for (int i = 0; i < kHeight; ++i) from[i] = &a.at(std::min<int64_t>(i, a.rows - 1), 0);
    Vector totals[kHeight][2] = {};
    for (int64_t k = 0; k < depth_; ++k) {
      Vector left;
      Vector right;
      std::memcpy(&left, rows_[k], sizeof left);
      std::memcpy(&right, rows_[k] + kLanes, sizeof right);
      for (int i = 0; i < kHeight; ++i) {
        const double factor = from[i][k * a.column_stride];
        totals[i][0] += factor * left;
        totals[i][1] += factor * right;
      }
    }
    for (int i = 0; i < kHeight; ++i) {
      double row[kWidth];
      const Vector left = totals[i][0];
      const Vector right = totals[i][1];
      std::memcpy(row, &left, sizeof left);
      std::memcpy(row + kLanes, &right, sizeof right);
      if (i >= a.rows) continue;
      for (int64_t j = 0; j < width_; ++j) sums[i * sums_stride + j] += row[j];
    }
  }

 private:
  // GCC ignores a dependent vector size on an alias declaration.
  typedef double Vector __attribute__((vector_size(kVectorBytes)));

  alignas(kVectorBytes) double rows_[kDepth][kWidth];
  int64_t depth_;
  int64_t width_;
};

}  // namespace

void MultiplyAdd(Level level, const Matrix<double>& a, const Matrix<double>& b, double* sums) {
  RunVectorised(level, [=]<int kVectorBytes>() {
    constexpr int64_t kWidth = Panel<kVectorBytes>::kWidth;
    for (int64_t k = 0; k < b.rows; k += kDepth) {
      const int64_t depth = std::min(kDepth, b.rows - k);
      for (int64_t j = 0; j < b.columns; j += kWidth) {
        const Panel<kVectorBytes> panel(b.Block(k, j, depth, std::min(kWidth, b.columns - j)));
        for (int64_t i = 0; i < a.rows; i += kHeight) {
          panel.MultiplyAdd(a.Block(i, k, std::min<int64_t>(kHeight, a.rows - i), depth),
                            sums + i * b.columns + j, b.columns);
        }
      }
    }
  });
}

}  // namespace shunter::cpu
