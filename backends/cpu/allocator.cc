#include "backends/cpu/allocator.h"

#include <sys/mman.h>

#include <algorithm>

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

uint64_t InWholePages(uint64_t size) { return (size + kPage - 1) / kPage * kPage; }

}  // namespace

Allocator::Allocator(const Node& node, hal::Budget& budget)
    : node_(node), budget_(budget), capacity_(ReadMemoryLimits().total) {
  if (node.memory_bytes() != 0) capacity_ = std::min(capacity_, node.memory_bytes());
}

absl::StatusOr<std::unique_ptr<HostMemory>> Allocator::Allocate(uint64_t size) {
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, ChargeFor(size));
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Anonymous(size));
  RETURN_IF_ERROR(Populate(mapping.bytes(), size, /*is_private=*/true));
  return std::make_unique<HostMemory>(std::move(mapping), std::move(charge));
}

absl::Status Allocator::Reallocate(HostMemory& memory, uint64_t size) {
  RETURN_IF_ERROR(CheckCapacity(size));
  // It has no pages until it is touched, and by then the old ones have gone.
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Anonymous(size));
  const uint64_t growth = size - std::min(size, memory.size());
  RETURN_IF_ERROR(Reserve(growth));
  absl::Status charged = budget_.Adjust(memory.charge_, InWholePages(size));
  if (charged.ok()) {
    memory.bytes_ = mapping.bytes();
    memory.owned_ = std::move(mapping);
    Touch(memory.bytes_, /*is_private=*/true);
  }
  Unreserve(growth);
  return charged;
}

absl::StatusOr<hal::SharedMemory> Allocator::AllocateShared(uint64_t size) {
  ASSIGN_OR_RETURN(hal::Budget::Charge charge, ChargeFor(size));
  hal::SharedMemory shared = {.mapped_size = size};
  if (size > 0) {
    ASSIGN_OR_RETURN(shared.fd, CreateSharedMemory("shunter-buffer", size));
  }
  ASSIGN_OR_RETURN(Mapping mapping,
                   Mapping::Shared(shared.fd.get(), size, Mapping::Access::kReadWrite));
  RETURN_IF_ERROR(Populate(mapping.bytes(), size, /*is_private=*/false));
  shared.memory = std::make_unique<HostMemory>(std::move(mapping), std::move(charge));
  return shared;
}

absl::Status Allocator::Adopt(std::span<std::byte> bytes) {
  RETURN_IF_ERROR(CheckCapacity(bytes.size()));
  std::vector<unsigned char> present(bytes.size() / kPage + 1);
  mincore(bytes.data(), bytes.size(), present.data());
  return Populate(bytes, std::ranges::count(present, 0) * kPage, /*is_private=*/false);
}

absl::Status Allocator::CheckCapacity(uint64_t size) const {
  if (size <= capacity_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(size),
                                                   ": NUMA node ", node_.number(), " has ",
                                                   FormatBytes(capacity_)));
}

absl::StatusOr<hal::Budget::Charge> Allocator::ChargeFor(uint64_t size) {
  RETURN_IF_ERROR(CheckCapacity(size));
  return budget_.Take(InWholePages(size));
}

absl::Status Allocator::Populate(std::span<std::byte> bytes, uint64_t absent, bool is_private) {
  if (bytes.empty()) return absl::OkStatus();
  const uint64_t reserved = std::max(absent, kPage);
  RETURN_IF_ERROR(Reserve(reserved));
  Touch(bytes, is_private);
  Unreserve(reserved);
  return absl::OkStatus();
}

void Allocator::Touch(std::span<std::byte> bytes, bool is_private) const {
  // Shared memory has one policy for all who map it, so binding another device's buffer would take
  // it from its node. A refusal has been reported when the device was opened.
  if (is_private || !node_.HasMemoryPolicy(bytes)) node_.BindMemory(bytes).IgnoreError();
  if (bytes.size() >= kHugePage) madvise(bytes.data(), bytes.size(), MADV_HUGEPAGE);
  // Page by page: one call for all of them would hold up every other mapping in the process. A
  // shared page comes into being when it is read, and a private one only when it is written.
  volatile std::byte* const pages = bytes.data();
  for (uint64_t offset = 0; offset < bytes.size(); offset += kPage) {
    if (is_private) {
      pages[offset] = std::byte{0};
    } else {
      [[maybe_unused]] const std::byte touched = pages[offset];
    }
  }
}

void Allocator::Unreserve(uint64_t size) {
  const std::lock_guard lock(mutex_);
  pending_ -= size;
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
