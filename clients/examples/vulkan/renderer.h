// Stands for an application's own Vulkan code, which makes no call to Shunter.
#pragma once

#include <shunter/vulkan.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

// A device with one queue and two compute shaders. It owns all that it makes, and ends the program
// if Vulkan fails.
class Renderer {
 public:
  struct Point {
    // Null for none.
    VkSemaphore semaphore = VK_NULL_HANDLE;
    uint64_t value = 0;
  };

  // Mapped, and zeroed.
  struct Array {
    VkBuffer buffer = VK_NULL_HANDLE;
    VkDeviceMemory memory = VK_NULL_HANDLE;
    VkDeviceSize allocated = 0;
    uint32_t memory_type = 0;
    std::span<float> values;
  };

  // Opens the first discrete card, or else any device, with each extension for sharing that it has
  // besides `without`.
  explicit Renderer(std::string_view without = "");
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;
  ~Renderer();

  const shunter::client::VulkanDevice& handles() const { return handles_; }

  VkSemaphore CreateTimeline(VkExternalSemaphoreHandleTypeFlags exportable_as);
  Array CreateArray(uint32_t count, VkExternalMemoryHandleTypeFlags exportable_as = 0);

  // These return at once, and `shared` is the daemon's to use before and after.
  // shared[i] = i + frame
  void Draw(VkBuffer shared, uint32_t count, uint32_t frame, Point signal);
  // total[i] += shared[i]
  void Add(VkBuffer shared, const Array& total, Point wait, Point signal);

  // Returns the semaphore's value, once that is at least the point's.
  uint64_t Wait(Point point) const;

 private:
  struct Pass {
    VkPipeline pipeline = VK_NULL_HANDLE;
    VkBuffer shared = VK_NULL_HANDLE;
    VkBuffer to = VK_NULL_HANDLE;
    uint32_t count = 0;
    uint32_t frame = 0;
  };

  void ChooseCard();
  void OpenDevice(std::string_view without);
  void CreateLayoutsAndPools();
  VkPipeline CreatePipeline(std::span<const uint32_t> code);
  VkDescriptorSet Describe(const Pass& pass) const;
  VkCommandBuffer Record(const Pass& pass) const;
  void Submit(const Pass& pass, Point wait, Point signal) const;

  template <typename Info, typename Handle, typename Destroy>
  Handle Create(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                Destroy destroy, const Info& info);

  shunter::client::VulkanDevice handles_ = {vkGetInstanceProcAddr};
  uint32_t family_ = 0;
  VkQueue queue_ = VK_NULL_HANDLE;
  VkDescriptorSetLayout set_layout_ = VK_NULL_HANDLE;
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  VkDescriptorPool sets_ = VK_NULL_HANDLE;
  VkCommandPool commands_ = VK_NULL_HANDLE;
  VkPipeline draw_ = VK_NULL_HANDLE;
  VkPipeline add_ = VK_NULL_HANDLE;
  // Run in reverse.
  std::vector<std::function<void()>> cleanups_;
};
