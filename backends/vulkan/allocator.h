#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "backends/vulkan/commands.h"
#include "backends/vulkan/free_list.h"
#include "backends/vulkan/heaps.h"
#include "backends/vulkan/memory.h"

namespace shunter::vulkan {

// Makes each kind of Memory, and outlives it. Small ones share slabs, since a driver's allocations
// are slow and may be few. Thread-safe.
class Allocator {
 public:
  using Result = absl::StatusOr<std::unique_ptr<Memory>>;

  static absl::StatusOr<std::unique_ptr<Allocator>> Create(Context& context, hal::Budget& budget);
  Allocator(Context& context, hal::Budget& budget);

  uint64_t device_bytes() const { return heaps_.device_bytes(); }
  absl::Status CheckSize(uint64_t size) const { return heaps_.CheckSize(size); }
  // For Commands.
  VkBuffer patterns() const { return patterns_->buffer.get(); }

  // With arbitrary contents.
  Result Allocate(uint64_t size);
  Result AllocateZeroed(uint64_t size);
  Result AllocateCopy(std::span<const std::byte> bytes);
  // A memfd if the device's memory is the host's. Otherwise an opaque fd, if the driver has those.
  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size);
  Result ImportFd(int fd, uint64_t size, uint32_t memory_type);
  // Has a Shadow if the driver will not take the pages.
  Result ImportHost(std::span<std::byte> bytes);
  // Host memory for the backend's own needs, so outside the budget.
  absl::StatusOr<std::shared_ptr<Block>> AllocateMapped(uint64_t size) {
    return heaps_.Allocate(Heaps::Place::kHost, size);
  }

  // Frees what is kept for reuse.
  void Trim();

 private:
  struct Slab {
    std::shared_ptr<Block> block;
    FreeList holes;
  };
  using Slabs = std::list<Slab>;

  std::unique_ptr<Memory> Describe(const std::shared_ptr<Block>& block, uint64_t offset,
                                   uint64_t size);
  absl::StatusOr<hal::SharedMemory> AllocateExported(uint64_t size);
  // Null if no slab has room and there is none for another.
  std::unique_ptr<Memory> Carve(uint64_t size);
  void Return(Slabs::iterator slab, uint64_t offset, uint64_t size);
  // Whether there were any.
  bool DropUnusedSlabs();
  // Tries again without the slab that is kept for reuse.
  absl::StatusOr<std::shared_ptr<Block>> Insist(
      const std::function<absl::StatusOr<std::shared_ptr<Block>>()>& make);
  // Runs commands on the upload queue, and waits for them. `upload_mutex_` is held.
  absl::Status Upload(const std::function<void(const Commands&)>& record);

  Context& context_;
  hal::Budget& budget_;
  const uint64_t slab_bytes_;
  Heaps heaps_;
  std::shared_ptr<Block> patterns_;
  std::atomic<uint64_t> serial_ = 0;

  std::mutex slab_mutex_;
  Slabs slabs_;

  std::mutex upload_mutex_;
  // Made when it is first needed.
  std::shared_ptr<Block> staging_;
  Owned<VkCommandPool> upload_pool_;
  Owned<VkSemaphore> uploaded_;
  uint64_t uploads_ = 0;
};

}  // namespace shunter::vulkan
