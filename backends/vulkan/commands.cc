#include "backends/vulkan/commands.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"

namespace shunter::vulkan {

absl::StatusOr<Commands> Commands::Begin(Context& context, VkCommandPool pool, VkBuffer patterns,
                                         bool reused) {
  const Api& api = context.api();
  const VkCommandBufferAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = pool,
                                           .level = VK_COMMAND_BUFFER_LEVEL_PRIMARY,
                                           .commandBufferCount = 1};
  VkCommandBuffer handle = nullptr;
  RETURN_IF_ERROR(context.Check(api.vkAllocateCommandBuffers(context.device(), &one, &handle),
                                "create a command buffer"));
  Commands commands;
  commands.context_ = &context;
  commands.patterns_ = patterns;
  commands.handle_ = {handle, [&context, pool](VkCommandBuffer old) {
                        context.api().vkFreeCommandBuffers(context.device(), pool, 1, &old);
                      }};
  VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  info.flags = reused ? VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
                      : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
  RETURN_IF_ERROR(context.Check(api.vkBeginCommandBuffer(handle, &info), "record commands"));
  commands.Barrier();
  return commands;
}

absl::Status Commands::End() {
  Barrier(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  return context_->Check(context_->api().vkEndCommandBuffer(handle()), "record commands");
}

void Commands::Barrier() const {
  Barrier(VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
          VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT);
}

void Commands::Barrier(VkPipelineStageFlags stage, VkAccessFlags access) const {
  const VkMemoryBarrier barrier = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                   .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                   .dstAccessMask = access};
  context_->api().vkCmdPipelineBarrier(handle(), VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, stage, 0, 1,
                                       &barrier, 0, nullptr, 0, nullptr);
}

uint32_t Commands::own_family() const {
  // With several, buffers are shared among them all.
  return context_->families().size() > 1 ? VK_QUEUE_FAMILY_IGNORED : context_->families()[0];
}

void Commands::Acquire(std::span<const VkBuffer> buffers) const {
  HandOver(buffers, {.dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
                     .srcQueueFamilyIndex = VK_QUEUE_FAMILY_EXTERNAL,
                     .dstQueueFamilyIndex = own_family()});
}

void Commands::Release(std::span<const VkBuffer> buffers) const {
  HandOver(buffers, {.srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                     .srcQueueFamilyIndex = own_family(),
                     .dstQueueFamilyIndex = VK_QUEUE_FAMILY_EXTERNAL});
}

void Commands::HandOver(std::span<const VkBuffer> buffers, VkBufferMemoryBarrier barrier) const {
  if (buffers.empty()) return;
  barrier.sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER;
  barrier.size = VK_WHOLE_SIZE;
  absl::InlinedVector<VkBufferMemoryBarrier, 8> barriers(buffers.size(), barrier);
  for (size_t i = 0; i < buffers.size(); ++i) barriers[i].buffer = buffers[i];
  context_->api().vkCmdPipelineBarrier(handle(), VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                                       VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0, nullptr,
                                       barriers.size(), barriers.data(), 0, nullptr);
}

void Commands::Copy(const Region& from, const Region& to) const {
  if (to.size == 0) return;
  const VkBufferCopy copy = {from.offset, to.offset, to.size};
  context_->api().vkCmdCopyBuffer(handle(), from.buffer, to.buffer, 1, &copy);
}

void Commands::Fill(const Region& to, uint8_t byte) const {
  // Vulkan fills only whole, aligned words. The bytes on either side are copied.
  const uint64_t head = std::min(RoundUp(to.offset, 4) - to.offset, to.size);
  const uint64_t tail = (to.size - head) % 4;
  const Region pattern = {patterns_, byte * kPatternRun};
  Copy(pattern, {to.buffer, to.offset, head});
  if (const uint64_t words = to.size - head - tail; words != 0) {
    context_->api().vkCmdFillBuffer(handle(), to.buffer, to.offset + head, words,
                                    byte * 0x01010101U);
  }
  Copy(pattern, {to.buffer, to.offset + to.size - tail, tail});
}

}  // namespace shunter::vulkan
