// Buffers and weights on the card, and pinned host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "backends/cuda/context.h"
#include "backends/hal/budget.h"
#include "backends/hal/memory.h"

namespace shunter::cuda {

constexpr uint64_t DivideUp(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit; }
constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) { return DivideUp(value, unit) * unit; }

class Memory : public hal::Memory {
 public:
  uint64_t size() const override { return size_; }
  // What kernels and copies use. Zero if the memory is empty.
  CUdeviceptr address() const { return address_; }
  bool on_host() const { return on_host_; }
  // What the host's own code uses, if it is on the host.
  virtual std::byte* host_address() const { return nullptr; }

  // Holds it until the memory has been freed.
  void Carry(hal::Budget::Charge charge) { charge_ = std::move(charge); }

 protected:
  Memory(CUdeviceptr address, uint64_t size, bool on_host)
      : address_(address), size_(size), on_host_(on_host) {}

 private:
  CUdeviceptr address_;
  uint64_t size_;
  bool on_host_;
  hal::Budget::Charge charge_;
};

inline CUdeviceptr AddressOf(const hal::Span& span) {
  if (span.memory == nullptr) return 0;
  return static_cast<const Memory*>(span.memory)->address() + span.offset;
}

// Allocates from a stream-ordered pool, because cuMemFree waits for every stream on the card.
// Thread-safe. It outlives what it allocates.
class Allocator {
 public:
  static absl::StatusOr<std::unique_ptr<Allocator>> Create(const Context& context);
  explicit Allocator(const Context& context) : context_(context) {}

  absl::StatusOr<std::unique_ptr<Memory>> AllocateZeroed(uint64_t size, hal::Budget& budget);
  absl::StatusOr<std::unique_ptr<Memory>> AllocateCopy(std::span<const std::byte> bytes,
                                                       hal::Budget& budget);
  // For the backend's own needs, so outside the budget. With arbitrary contents.
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t size);

  // Gives the driver what the pool keeps for reuse.
  void Trim() { Cu().cuMemPoolTrimTo(pool_.get(), 0); }

  // For zeroing.
  CUstream stream() const { return stream_.get(); }

 private:
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t size, hal::Budget& budget);

  const Context& context_;
  std::unique_ptr<CUmemPoolHandle_st, DriverDeleter<&Driver::cuMemPoolDestroy>> pool_;
  Stream stream_;
  // Apart from stream_, so that a large weight does not hold up small allocations.
  Stream upload_stream_;
};

absl::StatusOr<std::unique_ptr<Memory>> PinHostMemory(const Context& context,
                                                      std::span<std::byte> bytes);

// RESOURCE_EXHAUSTED, saying how much is free.
absl::Status OutOfMemory(uint64_t wanted);

}  // namespace shunter::cuda
