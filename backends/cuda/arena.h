#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "backends/cuda/context.h"

namespace shunter::cuda {

// Scratch memory at an address that never changes, so graphs stay valid while it grows and
// shrinks. Memory is mapped as far as the largest claim reaches. Thread-safe.
class Arena {
 public:
  // Keeps the start of an arena mapped. The arena outlives it.
  using Claim = std::shared_ptr<void>;

  static absl::StatusOr<std::unique_ptr<Arena>> Create(const Context& context);
  explicit Arena(const Context& context) : context_(context) {}
  ~Arena();

  CUdeviceptr address() const { return address_; }

  absl::StatusOr<Claim> Reserve(uint64_t size);

 private:
  absl::Status Grow();
  void Shrink();

  const Context& context_;
  CUmemAllocationProp properties_ = {};
  size_t granularity_ = 0;
  CUdeviceptr address_ = 0;
  uint64_t capacity_ = 0;

  std::mutex mutex_;
  std::multiset<uint64_t> claims_;
  // Where each mapped chunk starts.
  std::vector<uint64_t> chunks_;
  uint64_t mapped_ = 0;
};

}  // namespace shunter::cuda
