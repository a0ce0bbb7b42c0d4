#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/hal/budget.h"
#include "backends/hal/memory.h"

namespace shunter::cuda {

// Scratch memory at an address that never changes, so graphs stay valid while it grows and
// shrinks. Memory is mapped as far as the largest claim reaches. Thread-safe.
class Arena {
 public:
  static absl::StatusOr<std::unique_ptr<Arena>> Create(const Context& context, hal::Budget& budget);
  Arena(const Context& context, hal::Budget& budget) : context_(context), budget_(budget) {}
  ~Arena();

  CUdeviceptr address() const { return address_; }

  // The first `size` bytes, which stay mapped until the result is destroyed. The arena outlives it.
  absl::StatusOr<std::unique_ptr<hal::Memory>> Reserve(uint64_t size);

 private:
  class Claim;

  struct Chunk {
    uint64_t offset = 0;
    hal::Budget::Charge charge;
  };

  // Maps the next chunk on the way to `goal`.
  absl::Status Grow(uint64_t goal);
  void Shrink();

  const Context& context_;
  hal::Budget& budget_;
  CUmemAllocationProp properties_ = {};
  size_t granularity_ = 0;
  CUdeviceptr address_ = 0;
  uint64_t capacity_ = 0;

  std::mutex mutex_;
  std::multiset<uint64_t> claims_;
  std::vector<Chunk> chunks_;
  uint64_t mapped_ = 0;
};

}  // namespace shunter::cuda
