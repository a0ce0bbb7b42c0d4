#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/kernel.h"

namespace shunter::cuda {

// Copies and fills as kernel launches. In a graph these start sooner than copy nodes and can be
// pointed at any memory; between two host buffers they do not block the caller as cuMemcpy does.
class ByteMover {
 public:
  static absl::StatusOr<std::unique_ptr<ByteMover>> Create(const Card& card);

  // With `from` zero, sets every byte to `byte`.
  absl::Status Move(CUdeviceptr to, CUdeviceptr from, uint64_t size, uint8_t byte,
                    const Target& target) const;

  // Operands: to, from.
  std::shared_ptr<Operator> MakeCopy(uint64_t size) const;
  // Operand: to.
  std::shared_ptr<Operator> MakeFill(uint64_t size, uint8_t byte) const;

 private:
  Module module_;
  Function function_;
};

}  // namespace shunter::cuda
