#include "backends/cpu/product.h"

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

#include <algorithm>
#include <memory>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "backends/cpu/one_thread.h"
#include "kernels/cpu/rows.h"

namespace shunter::cpu {
namespace {

// Operands are converted in blocks this deep, which stay in the second-level cache.
constexpr int64_t kConvertedDepth = 256;

// A matrix as BLAS takes it: lines of adjacent elements that do not overlap.
struct BlasMatrix {
  const float* data;
  char transposed;
  int64_t line_stride;
};

template <typename Element>
class Operand {
 public:
  explicit Operand(Level level) : level_(level) {}

  static bool NeedsCopy(const Matrix<Element>& matrix) {
    const Lines lines = LinesOf(matrix);
    return !std::is_same_v<Element, float> || lines.stride < lines.length;
  }

  // Valid until the next call, which is given no larger a matrix.
  BlasMatrix Prepare(const Matrix<Element>& matrix) {
    const Lines lines = LinesOf(matrix);
    if constexpr (std::is_same_v<Element, float>) {
      if (!NeedsCopy(matrix)) return {matrix.data, lines.transposed, lines.stride};
    }
    if (copy_ == nullptr)
      copy_ = std::make_unique_for_overwrite<float[]>(lines.count * lines.length);
    for (int64_t i = 0; i < lines.count; ++i) {
      Rows<Element>::Convert(level_, matrix.data + i * lines.stride, &copy_[i * lines.length],
                             lines.length);
    }
    return {copy_.get(), lines.transposed, lines.length};
  }

 private:
  struct Lines {
    char transposed;
    int64_t count;
    int64_t length;
    int64_t stride;
  };

  static Lines LinesOf(const Matrix<Element>& matrix) {
    Lines lines = matrix.column_stride == 1
                      ? Lines{'N', matrix.rows, matrix.columns, matrix.row_stride}
                      : Lines{'T', matrix.columns, matrix.rows, matrix.column_stride};
    if (lines.count == 1) lines.stride = lines.length;
    return lines;
  }

  Level level_;
  std::unique_ptr<float[]> copy_;
};

}  // namespace

template <typename Element>
absl::Status Multiply(Level level, const Matrix<Element>& a, const Matrix<Element>& b,
                      Wide<Element>* sums) {
  if constexpr (std::is_same_v<Element, double>) {
    std::fill_n(sums, a.rows * b.columns, 0);
    MultiplyAdd(level, a, b, sums);
  } else {
    KeepOneDnnOnThisThread();
    Operand<Element> left(level);
    Operand<Element> right(level);
    const bool copies = Operand<Element>::NeedsCopy(a) || Operand<Element>::NeedsCopy(b);
    const int64_t step = copies ? kConvertedDepth : b.rows;
    for (int64_t k = 0; k < b.rows; k += step) {
      const int64_t depth = std::min(step, b.rows - k);
      const BlasMatrix x = left.Prepare(a.Block(0, k, a.rows, depth));
      const BlasMatrix y = right.Prepare(b.Block(k, 0, depth, b.columns));
      const dnnl_status_t status =
          dnnl_sgemm(x.transposed, y.transposed, a.rows, b.columns, depth, 1, x.data, x.line_stride,
                     y.data, y.line_stride, k == 0 ? 0 : 1, sums, b.columns);
      if (status != dnnl_success) {
        return absl::InternalError(
            absl::StrCat("oneDNN's sgemm failed: ", dnnl_status2str(status)));
      }
    }
  }
  return absl::OkStatus();
}

template absl::Status Multiply(Level, const Matrix<F16>&, const Matrix<F16>&, float*);
template absl::Status Multiply(Level, const Matrix<Bf16>&, const Matrix<Bf16>&, float*);
template absl::Status Multiply(Level, const Matrix<float>&, const Matrix<float>&, float*);
template absl::Status Multiply(Level, const Matrix<double>&, const Matrix<double>&, double*);

}  // namespace shunter::cpu
