#pragma once

#include <cstddef>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "backends/hal/plan.h"
#include "kernels/cpu/level.h"

namespace shunter::cpu {

// A gemm cut into tiles of its result, each of which one thread multiplies and finishes while it is
// in the cache. Immutable.
class TiledGemm {
 public:
  using Locate = absl::FunctionRef<std::byte*(const hal::Range&)>;

  // `gemm` must outlive the result. `threads` is how many will share the tiles.
  static std::unique_ptr<const TiledGemm> Create(const hal::Gemm& gemm, Level level,
                                                 size_t threads);

  virtual ~TiledGemm() = default;

  virtual uint64_t tiles() const = 0;
  virtual absl::Status Run(uint64_t begin, uint64_t end, Locate locate) const = 0;
};

}  // namespace shunter::cpu
