// clamp_counts.comp, compiled when the program is built, and what it takes.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace shunter::vulkan {

// In order: the counts, and the VkDispatchIndirectCommand that it writes.
inline constexpr uint32_t kClampBuffers = 2;

// The push constants.
struct ClampConstants {
  // The bytes from the start of each buffer to its first element.
  std::array<uint32_t, kClampBuffers> skews = {};
  // How many counts there are. The other axes get their most.
  uint32_t axes = 0;
  std::array<uint32_t, 3> most = {};
};

std::span<const uint32_t> ClampCode();

}  // namespace shunter::vulkan
