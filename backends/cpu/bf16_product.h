#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/level.h"
#include "kernels/cpu/matrix.h"

namespace shunter::cpu {

// oneDNN's products for the tiles of one gemm, on a processor that multiplies bf16 directly. The
// tiles differ only in height and width. Once prepared, any thread may use it.
class Bf16Products {
 public:
  explicit Bf16Products(Level level) : level_(level) {}

  // Looks only at shapes and strides. Does nothing if the processor or oneDNN has no fast way.
  void Prepare(const Matrix<Bf16>& a, const Matrix<Bf16>& b);

  bool Has(const Matrix<Bf16>& a, const Matrix<Bf16>& b) const {
    return products_.contains({a.rows, b.columns});
  }

  // As Multiply in product.h.
  absl::Status Multiply(const Matrix<Bf16>& a, const Matrix<Bf16>& b, float* sums) const;

 private:
  struct Product;

  Level level_;
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<const Product>> products_;
};

}  // namespace shunter::cpu
