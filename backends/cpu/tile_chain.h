#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/right_of_way.h"
#include "backends/hal/device.h"

namespace shunter::cpu {

// One run of a hal::TileChain, which threads share by taking its workgroups in turn.
class ChainRun {
 public:
  // The arguments outlive it. `threads` is how many are expected.
  ChainRun(std::span<const hal::Command> commands, const hal::Resources& resources,
           TiledGemm::Locate locate, uint64_t threads);

  // Works until nothing is left, a kernel fails or `courtesy` is due, in `tile_scratch` of the
  // thread's own.
  absl::Status Work(std::byte* tile_scratch, const Courtesy& courtesy);
  bool done() const { return next_ >= workgroups_; }

 private:
  const std::span<const hal::Command> commands_;
  const hal::Resources& resources_;
  const TiledGemm::Locate locate_;
  const uint64_t workgroups_;
  // How many a thread takes at once.
  const uint64_t share_;
  std::atomic<uint64_t> next_ = 0;
};

}  // namespace shunter::cpu
