#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/pace.h"
#include "backends/cpu/thread_pool.h"
#include "backends/hal/device.h"
#include "backends/hal/scratch.h"
#include "kernels/cpu/level.h"

namespace shunter::cpu {

// A plan whose commands and chains run one after another, each spread over the pool. Thread-safe.
class Executable final : public hal::Executable {
 public:
  static absl::StatusOr<std::unique_ptr<Executable>> Create(hal::Plan plan,
                                                            hal::Resources resources, Level level,
                                                            ThreadPool& pool,
                                                            hal::Scratch& scratch);

  Executable(hal::Plan plan, hal::Resources resources, ThreadPool& pool);

  // The plan's, and room for each thread's tiles.
  uint64_t scratch_size() const { return scratch_size_; }

  // Whether the next run should take less than kQuick.
  bool quick() const { return !indirect_ && pace_.quick(); }

  // `scratch` holds scratch_size(). Stops at the first command that fails.
  absl::Status Run(std::span<const hal::Span> bindings, std::byte* scratch, Courtesy& courtesy);

 private:
  struct Step {
    // Of all its threads together.
    Pace pace;
    std::unique_ptr<const TiledGemm> gemm;
  };

  absl::Status RunCommand(const hal::Command& command, Step& step, TiledGemm::Locate locate,
                          Courtesy& courtesy);
  absl::Status RunDispatch(const hal::Dispatch& dispatch, Step& step, TiledGemm::Locate locate,
                           Courtesy& courtesy);
  absl::Status RunChain(const hal::TileChain& chain, TiledGemm::Locate locate, std::byte* scratch,
                        Courtesy& courtesy);
  uint64_t CountThreads(const hal::TileChain& chain) const;
  absl::Status Spread(Step& step, uint64_t count, Courtesy& courtesy, ThreadPool::Body body);

  const hal::Plan plan_;
  const hal::Resources resources_;
  ThreadPool& pool_;
  // One per command.
  std::vector<Step> steps_;
  // Where the threads' tiles start in the scratch.
  const uint64_t tiles_offset_;
  uint64_t scratch_size_;
  hal::Scratch::Claim claim_;
  // Its data sets a grid, so its past says nothing of its next run.
  bool indirect_ = false;
  Pace pace_;
};

}  // namespace shunter::cpu
