// Calls a kernel through its C interface.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/kernel_loader.h"
#include "backends/hal/device.h"
#include "kernels/abi.h"

namespace shunter::cpu {

uint64_t CountWorkgroups(const hal::Dispatch& dispatch);

// A dispatch whose ranges have addresses. Making it reads an indirect one's counts.
class BoundDispatch {
 public:
  BoundDispatch(const hal::Dispatch& dispatch, const hal::Resources& resources,
                TiledGemm::Locate locate);

  uint64_t workgroups() const { return uint64_t{grid_[0]} * grid_[1] * grid_[2]; }

  // Gives a buffer argument another address.
  void Move(size_t argument, void* data) { arguments_[argument].buffer.data = data; }

  // Workgroups are numbered with the first axis changing fastest. Several threads may be here.
  absl::Status Run(uint64_t begin, uint64_t end) const;

 private:
  const LoadedKernel& kernel_;
  std::array<uint32_t, 3> grid_;
  absl::InlinedVector<shunter_argument, 16> arguments_;
};

}  // namespace shunter::cpu
