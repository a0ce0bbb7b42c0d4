#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/driver.h"

namespace shunter::cuda {

// Most of a card's multiprocessors, as a green context. Kernels that are launched or captured on
// its streams keep off the rest. It shares the primary context's memory and code, and outlives its
// streams.
class Partition {
 public:
  // Leaves out at least `percent` of them, in the units that the card allows.
  static absl::StatusOr<std::unique_ptr<Partition>> Create(CUdevice device, uint32_t percent);

  int multiprocessors() const { return multiprocessors_; }
  absl::StatusOr<Stream> CreateStream(Priority priority) const;

 private:
  std::unique_ptr<CUgreenCtx_st, DriverDeleter<&Driver::cuGreenCtxDestroy>> context_;
  int multiprocessors_ = 0;
};

}  // namespace shunter::cuda
