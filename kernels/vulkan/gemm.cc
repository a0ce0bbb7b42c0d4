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

}  // namespace

std::span<const uint32_t> GemmCode(GemmType type) {
  constexpr std::array<std::span<const uint32_t>, 4> kCode = {kF16, kBf16, kF32, kF64};
  return kCode[static_cast<size_t>(type)];
}

}  // namespace shunter::vulkan
