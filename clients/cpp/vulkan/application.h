#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>

#include "clients/cpp/fork.h"
#include "shunter/local/v1/local.pb.h"
#include "shunter/vulkan.h"

#define SHUNTER_APPLICATION_INSTANCE_CALLS(X)       \
  X(vkGetDeviceProcAddr)                            \
  X(vkGetPhysicalDeviceExternalBufferProperties)    \
  X(vkGetPhysicalDeviceExternalSemaphoreProperties) \
  X(vkGetPhysicalDeviceMemoryProperties)            \
  X(vkGetPhysicalDeviceProperties2)

#define SHUNTER_APPLICATION_DEVICE_CALLS(X) \
  X(vkAllocateMemory)                       \
  X(vkBindBufferMemory)                     \
  X(vkCreateBuffer)                         \
  X(vkCreateSemaphore)                      \
  X(vkDestroyBuffer)                        \
  X(vkDestroySemaphore)                     \
  X(vkFreeMemory)                           \
  X(vkGetBufferMemoryRequirements)          \
  X(vkGetSemaphoreCounterValue)             \
  X(vkSignalSemaphore)                      \
  X(vkWaitSemaphores)

// Each is null unless its extension is enabled.
#define SHUNTER_APPLICATION_EXTENSION_CALLS(X) \
  X(vkGetMemoryFdKHR)                          \
  X(vkGetMemoryHostPointerPropertiesEXT)       \
  X(vkGetSemaphoreFdKHR)                       \
  X(vkImportSemaphoreFdKHR)

namespace shunter::client::internal {

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

// The child of a fork has neither the driver's threads nor ours, so it never destroys the result.
template <typename T>
std::shared_ptr<T> ShareUnlessForked(std::unique_ptr<T> object) {
  return {object.release(), [](T* unused) {
            if (!Forked()) std::default_delete<T>()(unused);
          }};
}

// OK, or "the application's driver cannot ", `action`, and the result.
absl::Status FromVulkan(VkResult result, const char* action);

// An application's device: its calls, what it can share, and with which of the daemon's devices.
struct Application {
  template <typename Handle, typename Destroy>
  Owned<Handle> Own(Handle handle, Destroy destroy) const {
    return {handle, [device = device, destroy](Handle old) { destroy(device, old, nullptr); }};
  }

  Client client;
  VkPhysicalDevice physical_device = nullptr;
  VkDevice device = nullptr;
  local::v1::VulkanDriver driver;
  // The daemon's device on this card, if it has one, and whether that is a Vulkan device.
  std::string neighbour;
  bool neighbour_is_vulkan = false;
  // Zero if it imports no host memory.
  uint64_t host_alignment = 0;
  // It exports and imports timeline semaphores as opaque fds.
  bool shares_semaphores = false;
  // The furthest that a semaphore may be raised at once.
  uint64_t longest_step = 0;

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define SHUNTER_APPLICATION_DECLARE(name) PFN_##name name = nullptr;
  SHUNTER_APPLICATION_INSTANCE_CALLS(SHUNTER_APPLICATION_DECLARE)
  SHUNTER_APPLICATION_DEVICE_CALLS(SHUNTER_APPLICATION_DECLARE)
  SHUNTER_APPLICATION_EXTENSION_CALLS(SHUNTER_APPLICATION_DECLARE)
#undef SHUNTER_APPLICATION_DECLARE
};

}  // namespace shunter::client::internal
