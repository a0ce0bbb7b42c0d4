// VK_KHR_cooperative_matrix, which is newer than Debian 12's headers and glslc.
#pragma once

#include <cstdint>
#include <span>

#include "backends/vulkan/instance.h"
#include "backends/vulkan/spirv_words.h"

namespace shunter::vulkan {

inline constexpr const char* kMatrixExtension = "VK_KHR_cooperative_matrix";

// VkPhysicalDeviceCooperativeMatrixFeaturesKHR.
struct MatrixFeatures {
  uint32_t type = 1000506000;
  void* next = nullptr;
  VkBool32 matrices = VK_FALSE;
  VkBool32 robust_access = VK_FALSE;
};

// Whether a subgroup multiplies f16 matrices of 16 by 16, with sums in f32. The device offers
// kMatrixExtension.
bool MultipliesF16Matrices(const Instance& instance, VkPhysicalDevice device);

// Turns the project's own code from SPV_NV_cooperative_matrix into SPV_KHR_cooperative_matrix. A
// matrix of f32 is taken for sums, and one whose columns are a specialization constant for a right
// operand.
Words ToKhronosMatrices(std::span<const uint32_t> code);

}  // namespace shunter::vulkan
