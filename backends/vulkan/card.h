#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"
#include "backends/vulkan/cooperative_matrix.h"
#include "backends/vulkan/instance.h"

namespace shunter::vulkan {

// The capabilities that a kernel may have, numbered as in the SPIR-V specification.
enum Capability : uint32_t {
  kMatrix = 0,
  kShader = 1,
  kFloat16 = 9,
  kFloat64 = 10,
  kInt64 = 11,
  kInt64Atomics = 12,
  kInt16 = 22,
  kInt8 = 39,
  // The first of eight, which are in the order of VkSubgroupFeatureFlagBits.
  kGroupNonUniform = 61,
  kStorageBuffer16BitAccess = 4433,
  kUniformAndStorageBuffer16BitAccess = 4434,
  kVariablePointersStorageBuffer = 4441,
  kVariablePointers = 4442,
  kStorageBuffer8BitAccess = 4448,
  kUniformAndStorageBuffer8BitAccess = 4449,
  kVulkanMemoryModel = 5345,
  kVulkanMemoryModelDeviceScope = 5346,
  kDotProductInputAll = 6016,
  kDotProductInput4x8Bit = 6017,
  kDotProductInput4x8BitPacked = 6018,
  kDotProduct = 6019,
};

struct Features {
  // Chains the parts that a device has, for as long as this stays where it is.
  VkPhysicalDeviceFeatures2* Link(bool has_version_1_3, bool has_robustness2, bool has_matrices);

  VkPhysicalDeviceFeatures2 core = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceRobustness2FeaturesEXT robustness2 = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT};
  MatrixFeatures matrix;
};

// What a physical device is, and what the backend uses of it.
struct Card {
  // FAILED_PRECONDITION names what it lacks.
  static absl::StatusOr<Card> Examine(const Instance& instance, uint32_t index);

  const char* architecture() const { return has_version_1_3 ? "vulkan1.3" : "vulkan1.2"; }
  bool Has(uint32_t capability) const { return std::ranges::count(capabilities, capability) != 0; }
  bool has_null_descriptors() const { return features.robustness2.nullDescriptor != 0; }
  // It can run the gemm that uses cooperative matrices.
  bool has_matrices() const { return features.matrix.matrices != 0; }

  // FAILED_PRECONDITION names the version, capability or size that the code needs and this lacks.
  absl::Status CheckCanRun(const hal::KernelCode& code) const;

  VkPhysicalDevice handle = nullptr;
  std::string name;
  std::string uuid;
  std::string driver_uuid;
  // -1 if unknown.
  int numa_node = -1;
  VkPhysicalDeviceProperties properties = {};
  VkPhysicalDeviceMemoryProperties memory = {};
  std::vector<VkQueueFamilyProperties> families;
  bool has_version_1_3 = false;
  bool software = false;
  // The device's memory is the host's, and is used as such.
  bool unified = false;
  // Lavapipe silently ends a thread's loops once they have made 65,535 passes between them.
  bool cuts_loops_short = false;
  // The widths of float in which it can be told to honour NaNs, infinities and the sign of zero.
  std::vector<uint32_t> exact_float_widths;
  // It can be told to round f16 to nearest even and keep its subnormals, whatever it does with f32.
  bool rounds_f16_exactly = false;
  // Zeros unless a kernel can ask for any power of two from the first to the second.
  std::array<uint32_t, 2> subgroup_sizes = {};
  uint64_t most_allocation_bytes = 0;
  uint32_t most_bindings = 0;
  // Zero if it imports no host memory.
  uint64_t import_alignment = 0;
  // It both exports and imports these as opaque fds.
  bool shares_memory = false;
  bool shares_semaphores = false;

  // Those to enable.
  Features features;
  std::vector<const char*> extensions;
  std::vector<uint32_t> capabilities;
};

}  // namespace shunter::vulkan
