#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "backends/vulkan/context.h"
#include "base/file.h"

namespace shunter::vulkan {

// One allocation of the driver's, with a buffer over all of it that every queue may use.
struct Block {
  // Its part of a heap.
  std::shared_ptr<void> claim;
  Owned<VkDeviceMemory> memory;
  Owned<VkBuffer> buffer;
  // Those of the allocation.
  uint64_t size = 0;
  uint32_t type = 0;
  // Null unless the host can reach it. It is coherent, so it needs no flushing.
  std::byte* mapped = nullptr;
};

// Makes blocks, and keeps them within the sizes of the device's heaps, which a driver need not.
// Thread-safe. It outlives them.
class Heaps {
 public:
  enum class Place { kDevice, kHost };

  explicit Heaps(Context& context) : context_(context) {}

  // The size of the heap that kDevice draws on.
  uint64_t device_bytes() const;

  // With arbitrary contents. `size` is not 0.
  absl::StatusOr<std::shared_ptr<Block>> Allocate(Place place, uint64_t size);

  // Fails if the driver will not take these pages. They outlive the result.
  absl::StatusOr<std::shared_ptr<Block>> Import(std::span<std::byte> bytes);

  // Device memory that Export takes, with arbitrary contents. Its buffer covers every byte of it.
  absl::StatusOr<std::shared_ptr<Block>> AllocateExportable(uint64_t size);
  absl::StatusOr<UniqueFd> Export(const Block& block);
  // `size` and `type` are those that the memory was allocated with. The caller keeps `fd`.
  absl::StatusOr<std::shared_ptr<Block>> Import(int fd, uint64_t size, uint32_t type);

  absl::Status CheckSize(uint64_t size) const;

 private:
  // Of the `allowed` types, the first with all of `needed` and `wanted`, or else of `needed`.
  absl::StatusOr<uint32_t> ChooseType(uint32_t allowed, VkMemoryPropertyFlags needed,
                                      VkMemoryPropertyFlags wanted) const;
  absl::StatusOr<VkMemoryRequirements> CreateBuffer(uint64_t size, const void* next, Block& block);
  // Reserve, which allocates, and then Bind.
  absl::Status Back(uint32_t type, uint64_t size, const void* next, Block& block);
  absl::Status Reserve(uint32_t type, uint64_t size, const void* next, Block& block);
  absl::Status Bind(const Block& block);
  absl::StatusOr<std::shared_ptr<void>> Claim(uint32_t heap, uint64_t size);

  Context& context_;
  std::mutex mutex_;
  std::array<uint64_t, VK_MAX_MEMORY_HEAPS> used_ = {};
  uint32_t blocks_ = 0;
};

}  // namespace shunter::vulkan
