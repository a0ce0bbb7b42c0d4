// The part of Vulkan's API that the backend calls, which is found at run time.
#pragma once

#include <vulkan/vulkan_core.h>

#include <functional>
#include <memory>
#include <type_traits>

#include "absl/status/status.h"

#define SHUNTER_VULKAN_INSTANCE_CALLS(X)            \
  X(vkCreateDebugUtilsMessengerEXT)                 \
  X(vkCreateDevice)                                 \
  X(vkDestroyDebugUtilsMessengerEXT)                \
  X(vkDestroyInstance)                              \
  X(vkEnumerateDeviceExtensionProperties)           \
  X(vkEnumeratePhysicalDevices)                     \
  X(vkGetDeviceProcAddr)                            \
  X(vkGetPhysicalDeviceExternalBufferProperties)    \
  X(vkGetPhysicalDeviceExternalSemaphoreProperties) \
  X(vkGetPhysicalDeviceFeatures2)                   \
  X(vkGetPhysicalDeviceMemoryProperties)            \
  X(vkGetPhysicalDeviceProperties)                  \
  X(vkGetPhysicalDeviceProperties2)                 \
  X(vkGetPhysicalDeviceQueueFamilyProperties)

#define SHUNTER_VULKAN_DEVICE_CALLS(X)   \
  X(vkAllocateCommandBuffers)            \
  X(vkAllocateMemory)                    \
  X(vkBeginCommandBuffer)                \
  X(vkBindBufferMemory)                  \
  X(vkCmdBindPipeline)                   \
  X(vkCmdCopyBuffer)                     \
  X(vkCmdCopyQueryPoolResults)           \
  X(vkCmdDispatch)                       \
  X(vkCmdDispatchIndirect)               \
  X(vkCmdFillBuffer)                     \
  X(vkCmdPipelineBarrier)                \
  X(vkCmdPushConstants)                  \
  X(vkCmdPushDescriptorSetKHR)           \
  X(vkCmdResetQueryPool)                 \
  X(vkCmdWriteTimestamp)                 \
  X(vkCreateBuffer)                      \
  X(vkCreateCommandPool)                 \
  X(vkCreateComputePipelines)            \
  X(vkCreateDescriptorSetLayout)         \
  X(vkCreatePipelineCache)               \
  X(vkCreatePipelineLayout)              \
  X(vkCreateQueryPool)                   \
  X(vkCreateSemaphore)                   \
  X(vkCreateShaderModule)                \
  X(vkDestroyBuffer)                     \
  X(vkDestroyCommandPool)                \
  X(vkDestroyDescriptorSetLayout)        \
  X(vkDestroyDevice)                     \
  X(vkDestroyPipeline)                   \
  X(vkDestroyPipelineCache)              \
  X(vkDestroyPipelineLayout)             \
  X(vkDestroyQueryPool)                  \
  X(vkDestroySemaphore)                  \
  X(vkDestroyShaderModule)               \
  X(vkEndCommandBuffer)                  \
  X(vkFreeCommandBuffers)                \
  X(vkFreeMemory)                        \
  X(vkGetBufferMemoryRequirements)       \
  X(vkGetDeviceQueue)                    \
  X(vkGetMemoryFdKHR)                    \
  X(vkGetMemoryHostPointerPropertiesEXT) \
  X(vkGetPipelineCacheData)              \
  X(vkGetSemaphoreCounterValue)          \
  X(vkGetSemaphoreFdKHR)                 \
  X(vkImportSemaphoreFdKHR)              \
  X(vkMapMemory)                         \
  X(vkQueueSubmit)                       \
  X(vkSignalSemaphore)                   \
  X(vkWaitSemaphores)

namespace shunter::vulkan {

// A call is null if its extension is not enabled.
struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define SHUNTER_VULKAN_DECLARE(name) PFN_##name name = nullptr;
  SHUNTER_VULKAN_INSTANCE_CALLS(SHUNTER_VULKAN_DECLARE)
  SHUNTER_VULKAN_DEVICE_CALLS(SHUNTER_VULKAN_DECLARE)
#undef SHUNTER_VULKAN_DECLARE
};

// Of every buffer.
inline constexpr VkBufferUsageFlags kBufferUsage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                                   VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                                   VK_BUFFER_USAGE_TRANSFER_DST_BIT;
inline constexpr auto kOpaqueMemory = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
inline constexpr auto kOpaqueSemaphore = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT;

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// OK, or a failure such as "cannot allocate memory: VK_ERROR_OUT_OF_DEVICE_MEMORY".
absl::Status ToStatus(VkResult result, const char* action);

constexpr uint64_t RoundUp(uint64_t value, uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace shunter::vulkan
