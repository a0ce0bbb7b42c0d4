#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "absl/status/statusor.h"
#include "backends/cpu/node.h"
#include "backends/hal/budget.h"
#include "backends/hal/memory.h"
#include "base/file.h"

namespace shunter::cpu {

// Every hal::Memory of a CPU device.
class HostMemory final : public hal::Memory {
 public:
  explicit HostMemory(std::span<std::byte> borrowed, hal::Budget::Charge charge = {})
      : charge_(std::move(charge)), bytes_(borrowed) {}
  HostMemory(Mapping owned, hal::Budget::Charge charge)
      : charge_(std::move(charge)), bytes_(owned.bytes()), owned_(std::move(owned)) {}

  uint64_t size() const override { return bytes_.size(); }
  std::byte* data() const { return bytes_.data(); }

 private:
  friend class Allocator;

  hal::Budget::Charge charge_;
  std::span<std::byte> bytes_;
  Mapping owned_;
};

inline std::byte* AddressOf(const hal::Span& span) {
  return span.size == 0 ? nullptr
                        : static_cast<const HostMemory*>(span.memory)->data() + span.offset;
}

// Hands out a node's memory. Linux grants any mapping and kills the process when its pages turn out
// not to exist, so this checks what is available and then takes the pages at once. Thread-safe.
class Allocator {
 public:
  Allocator(const Node& node, hal::Budget& budget);

  uint64_t capacity() const { return capacity_; }

  // Zeroed. RESOURCE_EXHAUSTED if it does not fit.
  absl::StatusOr<std::unique_ptr<HostMemory>> Allocate(uint64_t size);
  // Gives what Allocate has made `size` bytes of zeros in place of its own, which needs room only
  // for the difference. After a failure it is as it was.
  absl::Status Reallocate(HostMemory& memory, uint64_t size);
  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size);
  // Takes those pages of another process's memory that do not exist yet. They go to this node,
  // unless that memory is already bound.
  absl::Status Adopt(std::span<std::byte> bytes);

 private:
  absl::Status CheckCapacity(uint64_t size) const;
  absl::StatusOr<hal::Budget::Charge> ChargeFor(uint64_t size);
  // Takes the pages, of which `absent` bytes are new.
  absl::Status Populate(std::span<std::byte> bytes, uint64_t absent, bool is_private);
  absl::Status Reserve(uint64_t size);
  void Unreserve(uint64_t size);
  void Touch(std::span<std::byte> bytes, bool is_private) const;

  const Node& node_;
  hal::Budget& budget_;
  uint64_t capacity_;
  std::mutex mutex_;
  // Reserved, but perhaps not yet visible in the system's figures.
  uint64_t pending_ = 0;
  // What may be reserved before those figures are read again.
  uint64_t allowance_ = 0;
};

}  // namespace shunter::cpu
