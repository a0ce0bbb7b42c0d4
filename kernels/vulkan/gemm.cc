#include "kernels/vulkan/gemm.h"

namespace shunter::vulkan {
namespace {

constexpr uint32_t kF16[] = {
#include "gemm_f16.inc"
};
constexpr uint32_t kBf16[] = {
#include "gemm_bf16.inc"
};
constexpr uint32_t kF32[] = {
#include "gemm_f32.inc"
};
constexpr uint32_t kF64[] = {
#include "gemm_f64.inc"
};
constexpr uint32_t kLinesLines[] = {
#include "matrix_gemm_false_false.inc"
};
constexpr uint32_t kLinesTerms[] = {
#include "matrix_gemm_false_true.inc"
};
constexpr uint32_t kTermsLines[] = {
#include "matrix_gemm_true_false.inc"
};
constexpr uint32_t kTermsTerms[] = {
#include "matrix_gemm_true_true.inc"
};

}  // namespace

std::span<const uint32_t> GemmCode(GemmType type) {
  constexpr std::array<std::span<const uint32_t>, 4> kCode = {kF16, kBf16, kF32, kF64};
  return kCode[static_cast<size_t>(type)];
}

std::span<const uint32_t> MatrixGemmCode(MatrixGemmLayout layout) {
  using Code = std::span<const uint32_t>;
  if (layout.a_by_terms) return layout.b_by_terms ? Code(kTermsTerms) : Code(kTermsLines);
  return layout.b_by_terms ? Code(kLinesTerms) : Code(kLinesLines);
}

}  // namespace shunter::vulkan
