// Shares buffers and timelines with a Vulkan application. docs/vulkan-interop.md is the guide.
//
// It is the library Shunter::vulkan, which does not link Vulkan: it makes every call through the
// application's own loader and layers, and never uses a queue. The client must be local. Like those
// of client.h, the classes are references that any thread may use. Drop them all before the
// VkDevice.
#pragma once

#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "shunter/client.h"

namespace shunter::client {

namespace internal {
struct Application;
struct BoundBuffer;
class SemaphoreTie;
}  // namespace internal

// Vulkan 1.2, with timelineSemaphore enabled. Enable whichever of these the driver has:
// VK_KHR_external_memory_fd, VK_KHR_external_semaphore_fd and VK_EXT_external_memory_host.
struct VulkanDevice {
  PFN_vkGetInstanceProcAddr get_instance_proc_addr = nullptr;
  VkInstance instance = VK_NULL_HANDLE;
  VkPhysicalDevice physical_device = VK_NULL_HANDLE;
  VkDevice device = VK_NULL_HANDLE;
};

// One buffer as the daemon and the application each name it. Keep it until the application's work
// on it is over.
class VulkanBuffer {
 public:
  const Buffer& buffer() const;
  // Its sharing mode is exclusive. Acquire it from VK_QUEUE_FAMILY_EXTERNAL, and release it there.
  VkBuffer handle() const;
  // Whether it is host memory, which a card reaches over the bus.
  bool in_host_memory() const;

 private:
  friend class Vulkan;
  explicit VulkanBuffer(std::shared_ptr<internal::BoundBuffer> bound) : bound_(std::move(bound)) {}

  std::shared_ptr<internal::BoundBuffer> bound_;
};

// A timeline semaphore and a timeline, one of which follows the other while this lives. Dropping
// the last copy can take 50 ms.
class VulkanSemaphore {
 public:
  // The value that stands for failure, in both directions.
  static constexpr uint64_t kFailed = UINT64_MAX;

  VkSemaphore handle() const;
  // Whether a thread of this process passes the values on. Otherwise the worker has the semaphore.
  bool bridged() const;

 private:
  friend class Vulkan;
  explicit VulkanSemaphore(std::shared_ptr<internal::SemaphoreTie> tie) : tie_(std::move(tie)) {}

  std::shared_ptr<internal::SemaphoreTie> tie_;
};

class Vulkan {
 public:
  static absl::StatusOr<Vulkan> Attach(const Client& client, const VulkanDevice& device,
                                       const Patience& patience = {});

  // The daemon's device on the application's card, a Vulkan one for choice. Empty if it has none.
  const std::string& device() const;

  // A new buffer of zeros on any of the daemon's devices: in that device's memory if the
  // application can reach that, and otherwise a host buffer.
  absl::StatusOr<VulkanBuffer> CreateBuffer(const std::string& device, uint64_t size,
                                            VkBufferUsageFlags usage,
                                            const Patience& patience = {}) const;
  // FAILED_PRECONDITION says why the application cannot reach the buffer's memory.
  absl::StatusOr<VulkanBuffer> ExportBuffer(const Buffer& buffer, VkBufferUsageFlags usage,
                                            const Patience& patience = {}) const;
  // A buffer over the whole of the application's own allocation, on a Vulkan device of the same
  // card. It was allocated with this size and type, as exportable by opaque fd, and not as
  // dedicated.
  absl::StatusOr<Buffer> ImportMemory(const std::string& device, VkDeviceMemory memory,
                                      VkDeviceSize size, uint32_t memory_type,
                                      const Patience& patience = {}) const;

  // A new semaphore that rises as the timeline does, for the application to wait on and never to
  // signal. It goes to kFailed if the timeline fails, the client closes or the daemon dies, and
  // Timeline::Wait then tells which values were good.
  absl::StatusOr<VulkanSemaphore> ExportTimeline(const Timeline& timeline,
                                                 const Patience& patience = {}) const;
  // Raises the timeline as the application's timeline semaphore rises. That must outlive the
  // result. `exportable_as` is what it was created with, which may be 0.
  absl::StatusOr<VulkanSemaphore> ImportSemaphore(VkSemaphore semaphore,
                                                  VkExternalSemaphoreHandleTypeFlags exportable_as,
                                                  const Timeline& timeline,
                                                  const Patience& patience = {}) const;
  // The handle types to create such a semaphore with. 0 if the driver exports none.
  VkExternalSemaphoreHandleTypeFlags semaphore_handle_types() const;

 private:
  explicit Vulkan(std::shared_ptr<const internal::Application> application)
      : application_(std::move(application)) {}

  std::shared_ptr<const internal::Application> application_;
};

}  // namespace shunter::client
