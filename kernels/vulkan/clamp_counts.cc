#include "kernels/vulkan/clamp_counts.h"

namespace shunter::vulkan {

std::span<const uint32_t> ClampCode() {
  static constexpr uint32_t kCode[] = {
#include "clamp_counts.inc"
  };
  return kCode;
}

}  // namespace shunter::vulkan
