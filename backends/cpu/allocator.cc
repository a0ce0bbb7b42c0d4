#include "backends/cpu/allocator.h"

#include <sys/mman.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "backends/cpu/system_limits.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

constexpr uint64_t kPage = 4096;
constexpr uint64_t kHugePage = 2 << 20;
constexpr uint64_t kMostAllowance = 16 << 20;
// Left for the rest of the daemon, or a sixteenth of the memory if that is less.
constexpr uint64_t kMargin = 256 << 20;

}  // namespace

Allocator::Allocator(const Node& node) : node_(node), capacity_(ReadMemoryLimits().total) {
  if (node.memory_bytes() != 0) capacity_ = std::min(capacity_, node.memory_bytes());
}

absl::StatusOr<std::unique_ptr<HostMemory>> Allocator::Allocate(uint64_t size) {
  if (size == 0) return std::make_unique<HostMemory>(Mapping());
  if (size > capacity_) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(size),
                                                     ": NUMA node ", node_.number(), " has ",
                                                     FormatBytes(capacity_)));
  }
  const uint64_t reserved = std::max(size, kPage);
  RETURN_IF_ERROR(Reserve(reserved));
  const absl::Cleanup settle = [&] {
    const std::lock_guard lock(mutex_);
    pending_ -= reserved;
  };
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Anonymous(size));
  const std::span<std::byte> bytes = mapping.bytes();
  node_.BindMemory(bytes);
  if (size >= kHugePage) madvise(bytes.data(), size, MADV_HUGEPAGE);
  // Page by page: one call for all of them would hold up every other mapping in the process.
  volatile std::byte* const pages = bytes.data();
  for (uint64_t offset = 0; offset < size; offset += kPage) pages[offset] = std::byte{0};
  return std::make_unique<HostMemory>(std::move(mapping));
}

absl::Status Allocator::Reserve(uint64_t size) {
  const std::lock_guard lock(mutex_);
  if (size > allowance_) {
    const MemoryLimits limits = ReadMemoryLimits();
    const uint64_t spoken_for = pending_ + std::min(kMargin, limits.total / 16);
    const uint64_t room = limits.available - std::min(limits.available, spoken_for);
    if (size > room) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(size), ": ",
                                                       FormatBytes(room),
                                                       " of host memory is free"));
    }
    allowance_ = size + std::min(room - size, kMostAllowance);
  }
  allowance_ -= size;
  pending_ += size;
  return absl::OkStatus();
}

}  // namespace shunter::cpu
