#pragma once

#include <cstdint>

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

 private:
  void Barrier(VkPipelineStageFlags stage, VkAccessFlags access) const;

  Context* context_ = nullptr;
  VkBuffer patterns_ = nullptr;
  Owned<VkCommandBuffer> handle_;
};

}  // namespace shunter::vulkan
