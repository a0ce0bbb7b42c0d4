#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "backends/hal/budget.h"
#include "backends/hal/memory.h"
#include "backends/vulkan/api.h"

namespace shunter::vulkan {

// Bytes of a buffer.
struct Region {
  VkBuffer buffer = nullptr;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// Host pages that the driver would not import. The device works on a copy of them, which the
// scheduler thread brings up to date before work starts, and copies back when it has ended.
struct Shadow {
  struct Range {
    uint64_t begin = 0;
    uint64_t end = 0;

    auto operator<=>(const Range&) const = default;
  };

  std::byte* pages = nullptr;
  // Those that issued work writes, where the copy is the newer of the two. Sorted.
  std::vector<Range> unreturned;
};

struct Memory final : hal::Memory {
  uint64_t size() const override { return region.size; }

  Region Part(uint64_t offset, uint64_t size) const {
    return {region.buffer, region.offset + offset, size};
  }

  // First, so that it counts until the memory has been freed.
  hal::Budget::Charge charge;
  // It has no buffer if it is empty.
  Region region;
  // Null unless the host can reach it.
  std::byte* mapped = nullptr;
  // Another process's driver holds it too. It is then the whole of its buffer.
  bool external = false;
  // Never used again, unlike an address or a handle.
  uint64_t serial = 0;
  std::unique_ptr<Shadow> shadow;
  // The host pages behind it, if they are its own. They go after `owner`.
  Mapping pages;
  // Keeps the region.
  std::shared_ptr<void> owner;
};

inline const Memory& MemoryOf(const hal::Span& span) {
  return static_cast<const Memory&>(*span.memory);
}

inline Region RegionOf(const hal::Span& span) {
  return MemoryOf(span).Part(span.offset, span.size);
}

}  // namespace shunter::vulkan
