#pragma once

#include <cstdint>
#include <span>

#include "backends/vulkan/context.h"
#include "backends/vulkan/memory.h"

namespace shunter::vulkan {

// A command buffer that runs after all that came before it on its queue, and whose writes the host
// can read once it has ended. Its pool outlives it, and the two are used by one thread at a time.
class Commands {
 public:
  // Holds each byte's value this many times, in order.
  static constexpr uint64_t kPatternRun = 4;

  // `patterns` is a buffer of 256 such runs. If `reused`, it may be submitted again, even while it
  // runs.
  static absl::StatusOr<Commands> Begin(Context& context, VkCommandPool pool, VkBuffer patterns,
                                        bool reused);
  absl::Status End();

  const Context& context() const { return *context_; }
  VkCommandBuffer handle() const { return handle_.get(); }

  // Later commands wait for earlier ones, and see what they wrote.
  void Barrier() const;
  // These take any offset and size, and run on any queue.
  void Copy(const Region& from, const Region& to) const;
  void Fill(const Region& to, uint8_t byte) const;
  // External memory belongs to VK_QUEUE_FAMILY_EXTERNAL, but from the first of these to the second.
  void Acquire(std::span<const VkBuffer> buffers) const;
  void Release(std::span<const VkBuffer> buffers) const;

 private:
  // The family that barriers name as the worker's own.
  uint32_t own_family() const;
  void HandOver(std::span<const VkBuffer> buffers, VkBufferMemoryBarrier barrier) const;
  void Barrier(VkPipelineStageFlags stage, VkAccessFlags access) const;

  Context* context_ = nullptr;
  VkBuffer patterns_ = nullptr;
  Owned<VkCommandBuffer> handle_;
};

}  // namespace shunter::vulkan
