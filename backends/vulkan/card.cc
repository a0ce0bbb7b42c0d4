#include "backends/vulkan/card.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "kernels/vulkan/gemm.h"

namespace shunter::vulkan {
namespace {

// The SPIR-V extensions that are part of Vulkan 1.2, and those that 1.3 adds.
constexpr auto kExtensions12 = std::to_array<std::string_view>(
    {"SPV_KHR_16bit_storage", "SPV_KHR_8bit_storage", "SPV_KHR_float_controls",
     "SPV_KHR_storage_buffer_storage_class", "SPV_KHR_variable_pointers",
     "SPV_KHR_vulkan_memory_model"});
constexpr auto kExtensions13 =
    std::to_array<std::string_view>({"SPV_KHR_integer_dot_product", "SPV_KHR_non_semantic_info"});

template <typename... Parts>
absl::Status Lacks(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

// As the CUDA backend writes it, so that one card has one name.
std::string FormatUuid(const uint8_t* bytes) {
  std::string text = "GPU-";
  for (size_t i = 0; i < VK_UUID_SIZE; ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    absl::StrAppend(&text, absl::Hex(bytes[i], absl::kZeroPad2));
  }
  return text;
}

bool Offers(const std::vector<VkExtensionProperties>& offered, std::string_view name) {
  return std::ranges::any_of(offered, [&](const auto& one) { return one.extensionName == name; });
}

// Adds the extension to those to enable, if the device has it.
bool TakeExtension(const std::vector<VkExtensionProperties>& offered, const char* name,
                   Card& card) {
  const bool found = Offers(offered, name);
  if (found) card.extensions.push_back(name);
  return found;
}

void TakeFeatures(const Features& offered, Card& card) {
  const auto take = [&](VkBool32& enabled, VkBool32 present, const std::vector<uint32_t>& allowed) {
    enabled = present;
    if (present) card.capabilities.insert(card.capabilities.end(), allowed.begin(), allowed.end());
  };
  card.capabilities = {kMatrix, kShader};
#define SHUNTER_TAKE(feature, ...) take(card.features.feature, offered.feature, {__VA_ARGS__})
  // Otherwise a kernel that strays could lose the device for every client.
  SHUNTER_TAKE(core.features.robustBufferAccess);
  SHUNTER_TAKE(core.features.shaderFloat64, kFloat64);
  SHUNTER_TAKE(core.features.shaderInt64, kInt64);
  SHUNTER_TAKE(core.features.shaderInt16, kInt16);
  SHUNTER_TAKE(v11.storageBuffer16BitAccess, kStorageBuffer16BitAccess);
  SHUNTER_TAKE(v11.uniformAndStorageBuffer16BitAccess, kUniformAndStorageBuffer16BitAccess);
  SHUNTER_TAKE(v11.variablePointersStorageBuffer, kVariablePointersStorageBuffer);
  SHUNTER_TAKE(v11.variablePointers, kVariablePointers);
  SHUNTER_TAKE(v12.timelineSemaphore);
  SHUNTER_TAKE(v12.shaderSubgroupExtendedTypes);
  SHUNTER_TAKE(v12.subgroupBroadcastDynamicId);
  SHUNTER_TAKE(v12.shaderFloat16, kFloat16);
  SHUNTER_TAKE(v12.shaderInt8, kInt8);
  SHUNTER_TAKE(v12.storageBuffer8BitAccess, kStorageBuffer8BitAccess);
  SHUNTER_TAKE(v12.uniformAndStorageBuffer8BitAccess, kUniformAndStorageBuffer8BitAccess);
  // One capability covers both kinds of memory.
  if (offered.v12.shaderSharedInt64Atomics) {
    SHUNTER_TAKE(v12.shaderSharedInt64Atomics);
    SHUNTER_TAKE(v12.shaderBufferInt64Atomics, kInt64Atomics);
  }
  // Without the second, the first would forbid the device scope that plain GLSL atomics have.
  if (offered.v12.vulkanMemoryModelDeviceScope) {
    SHUNTER_TAKE(v12.vulkanMemoryModel, kVulkanMemoryModel);
    SHUNTER_TAKE(v12.vulkanMemoryModelDeviceScope, kVulkanMemoryModelDeviceScope);
  }
  SHUNTER_TAKE(v13.maintenance4);
  SHUNTER_TAKE(v13.subgroupSizeControl);
  SHUNTER_TAKE(v13.computeFullSubgroups);
  SHUNTER_TAKE(v13.shaderZeroInitializeWorkgroupMemory);
  SHUNTER_TAKE(v13.shaderIntegerDotProduct, kDotProduct, kDotProductInputAll,
               kDotProductInput4x8Bit, kDotProductInput4x8BitPacked);
  // Otherwise it may still reach the rest of its slab.
  SHUNTER_TAKE(robustness2.robustBufferAccess2);
  SHUNTER_TAKE(robustness2.nullDescriptor);
#undef SHUNTER_TAKE
}

void ReadProperties(const Api& api, bool imports, Card& card) {
  VkPhysicalDevicePushDescriptorPropertiesKHR push = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PUSH_DESCRIPTOR_PROPERTIES_KHR};
  VkPhysicalDeviceVulkan11Properties v11 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
                                            &push};
  VkPhysicalDeviceVulkan12Properties v12 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES,
                                            &v11};
  VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v12};
  VkPhysicalDeviceVulkan13Properties v13 = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  if (card.has_version_1_3) v13.pNext = std::exchange(all.pNext, &v13);
  if (imports) host.pNext = std::exchange(all.pNext, &host);
  api.vkGetPhysicalDeviceProperties2(card.handle, &all);

  card.uuid = FormatUuid(v11.deviceUUID);
  card.driver_uuid = FormatUuid(v11.driverUUID);
  // Failure is passed on as the highest value, which must be within reach of any other.
  if (v12.maxTimelineSemaphoreValueDifference != UINT64_MAX) card.shares_semaphores = false;
  card.cuts_loops_short = v12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE;
  card.most_allocation_bytes = v11.maxMemoryAllocationSize;
  if (card.has_version_1_3) {
    card.most_allocation_bytes = std::min(card.most_allocation_bytes, v13.maxBufferSize);
  }
  card.most_bindings =
      std::min(push.maxPushDescriptors, card.properties.limits.maxPerStageDescriptorStorageBuffers);
  if (v12.shaderSignedZeroInfNanPreserveFloat16) card.exact_float_widths.push_back(16);
  if (v12.shaderSignedZeroInfNanPreserveFloat32) card.exact_float_widths.push_back(32);
  if (v12.shaderSignedZeroInfNanPreserveFloat64) card.exact_float_widths.push_back(64);
  constexpr auto kTogether = VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  card.rounds_f16_exactly = v12.shaderRoundingModeRTEFloat16 && v12.shaderDenormPreserveFloat16 &&
                            v12.roundingModeIndependence != kTogether &&
                            v12.denormBehaviorIndependence != kTogether;
  if (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) {
    card.subgroup_sizes = {v13.minSubgroupSize, v13.maxSubgroupSize};
  }
  card.import_alignment = host.minImportedHostPointerAlignment;
  for (uint32_t bit = 0; bit < 8; ++bit) {
    if (v11.subgroupSupportedOperations >> bit & 1) {
      card.capabilities.push_back(kGroupNonUniform + bit);
    }
  }
}

bool RunsMatrixGemm(const Instance& instance, const Card& card) {
  const auto [least, most] = card.subgroup_sizes;
  return card.Has(kFloat16) && card.rounds_f16_exactly && card.Has(kVulkanMemoryModel) &&
         least <= kMatrixGemmSubgroup && most >= kMatrixGemmSubgroup &&
         card.properties.limits.maxComputeSharedMemorySize >= kMatrixGemmSharedBytes &&
         MultipliesF16Matrices(instance, card.handle);
}

// A dedicated allocation can be bound only to an exact copy of its buffer, which an application
// with other queue families could not make.
bool SharesMemory(const Api& api, VkPhysicalDevice device) {
  const VkPhysicalDeviceExternalBufferInfo buffer = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
      .usage = kBufferUsage,
      .handleType = kOpaqueMemory};
  VkExternalBufferProperties found = {VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
  api.vkGetPhysicalDeviceExternalBufferProperties(device, &buffer, &found);
  constexpr VkExternalMemoryFeatureFlags kBothWays =
      VK_EXTERNAL_MEMORY_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT;
  return (found.externalMemoryProperties.externalMemoryFeatures &
          (kBothWays | VK_EXTERNAL_MEMORY_FEATURE_DEDICATED_ONLY_BIT)) == kBothWays;
}

bool SharesSemaphores(const Api& api, VkPhysicalDevice device) {
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkPhysicalDeviceExternalSemaphoreInfo semaphore = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_SEMAPHORE_INFO, &type, kOpaqueSemaphore};
  VkExternalSemaphoreProperties found = {VK_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_PROPERTIES};
  api.vkGetPhysicalDeviceExternalSemaphoreProperties(device, &semaphore, &found);
  constexpr VkExternalSemaphoreFeatureFlags kBothWays =
      VK_EXTERNAL_SEMAPHORE_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_SEMAPHORE_FEATURE_IMPORTABLE_BIT;
  return (found.externalSemaphoreFeatures & kBothWays) == kBothWays;
}

int FindNumaNode(const Api& api, VkPhysicalDevice device) {
  VkPhysicalDevicePCIBusInfoPropertiesEXT bus = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT};
  VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &bus};
  api.vkGetPhysicalDeviceProperties2(device, &all);
  std::ifstream file(absl::StrFormat("/sys/bus/pci/devices/%04x:%02x:%02x.%x/numa_node",
                                     bus.pciDomain, bus.pciBus, bus.pciDevice, bus.pciFunction));
  int node = -1;
  return file >> node ? node : -1;
}

}  // namespace

VkPhysicalDeviceFeatures2* Features::Link(bool has_version_1_3, bool has_robustness2,
                                          bool has_matrices) {
  core.pNext = &v11;
  v11.pNext = &v12;
  v12.pNext = nullptr;
  if (has_version_1_3) v13.pNext = std::exchange(core.pNext, &v13);
  if (has_robustness2) robustness2.pNext = std::exchange(core.pNext, &robustness2);
  if (has_matrices) matrix.next = std::exchange(core.pNext, &matrix);
  return &core;
}

absl::StatusOr<Card> Card::Examine(const Instance& instance, uint32_t index) {
  if (index >= instance.devices().size()) return Lacks("the device has gone");
  const Api& api = instance.api();
  Card card = {.handle = instance.devices()[index]};
  api.vkGetPhysicalDeviceProperties(card.handle, &card.properties);
  card.name = card.properties.deviceName;
  const uint32_t version = card.properties.apiVersion;
  if (version < VK_API_VERSION_1_2) {
    return Lacks(card.name, " has Vulkan 1.", VK_API_VERSION_MINOR(version), ", and 1.2 is needed");
  }
  card.has_version_1_3 = version >= VK_API_VERSION_1_3;
  card.software = card.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;

  uint32_t count = 0;
  api.vkEnumerateDeviceExtensionProperties(card.handle, nullptr, &count, nullptr);
  std::vector<VkExtensionProperties> extensions(count);
  RETURN_IF_ERROR(ToStatus(
      api.vkEnumerateDeviceExtensionProperties(card.handle, nullptr, &count, extensions.data()),
      "list the device's extensions"));
  if (!TakeExtension(extensions, VK_KHR_PUSH_DESCRIPTOR_EXTENSION_NAME, card)) {
    return Lacks(card.name, " lacks ", VK_KHR_PUSH_DESCRIPTOR_EXTENSION_NAME);
  }
  const bool robust = TakeExtension(extensions, VK_EXT_ROBUSTNESS_2_EXTENSION_NAME, card);
  const bool imports = TakeExtension(extensions, VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME, card);
  card.unified = card.software && imports;
  card.shares_memory = SharesMemory(api, card.handle) &&
                       TakeExtension(extensions, VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME, card);
  card.shares_semaphores =
      SharesSemaphores(api, card.handle) &&
      TakeExtension(extensions, VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME, card);
  if (Offers(extensions, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME)) {
    card.numa_node = FindNumaNode(api, card.handle);
  }

  Features offered;
  api.vkGetPhysicalDeviceFeatures2(card.handle, offered.Link(card.has_version_1_3, robust,
                                                             Offers(extensions, kMatrixExtension)));
  if (!offered.v12.timelineSemaphore) return Lacks(card.name, " lacks timeline semaphores");
  TakeFeatures(offered, card);
  ReadProperties(api, imports, card);
  if (offered.matrix.matrices && RunsMatrixGemm(instance, card)) {
    card.features.matrix.matrices = TakeExtension(extensions, kMatrixExtension, card);
  }
  api.vkGetPhysicalDeviceMemoryProperties(card.handle, &card.memory);
  api.vkGetPhysicalDeviceQueueFamilyProperties(card.handle, &count, nullptr);
  card.families.resize(count);
  api.vkGetPhysicalDeviceQueueFamilyProperties(card.handle, &count, card.families.data());
  return card;
}

absl::Status Card::CheckCanRun(const hal::KernelCode& code) const {
  if (code.architecture > architecture()) {
    return Lacks("it is for ", code.architecture, ", and ", name, " has ", architecture());
  }
  const hal::SpirvInterface& needs = code.spirv;
  for (const auto& capability : needs.capabilities) {
    if (Has(capability.number)) continue;
    return Lacks("it needs the capability ", capability.name, ", which is not available on ", name);
  }
  for (const std::string_view extension : needs.extensions) {
    if (std::ranges::count(kExtensions12, extension) != 0) continue;
    if (has_version_1_3 && std::ranges::count(kExtensions13, extension) != 0) continue;
    return Lacks("it needs the extension ", Quote(extension), ", which is not available on ", name);
  }
  const auto within = [&](const char* what, uint64_t value, uint64_t limit) {
    if (value <= limit) return absl::OkStatus();
    return Lacks("it needs ", value, " ", what, "; the limit of ", name, " is ", limit);
  };
  const VkPhysicalDeviceLimits& limits = properties.limits;
  const auto [x, y, z] = needs.workgroup;
  RETURN_IF_ERROR(within("threads along a workgroup's x", x, limits.maxComputeWorkGroupSize[0]));
  RETURN_IF_ERROR(within("threads along a workgroup's y", y, limits.maxComputeWorkGroupSize[1]));
  RETURN_IF_ERROR(within("threads along a workgroup's z", z, limits.maxComputeWorkGroupSize[2]));
  RETURN_IF_ERROR(
      within("threads in a workgroup", uint64_t{x} * y * z, limits.maxComputeWorkGroupInvocations));
  RETURN_IF_ERROR(
      within("bytes of shared memory", needs.shared_bytes, limits.maxComputeSharedMemorySize));
  RETURN_IF_ERROR(
      within("bytes of push constants", needs.push_constant_bytes, limits.maxPushConstantsSize));
  return within("bindings", needs.buffers, most_bindings);
}

}  // namespace shunter::vulkan
