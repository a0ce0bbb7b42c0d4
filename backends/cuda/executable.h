#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>

#include "backends/cuda/graph_cache.h"
#include "backends/cuda/program.h"
#include "backends/cuda/yield_points.h"
#include "backends/hal/device.h"
#include "backends/hal/scratch.h"

namespace shunter::cuda {

// Every hal::Executable of a CUDA device. Each slot of hal::Scratch has an address that never
// changes, so graphs are kept by slot.
class Executable : public hal::Executable {
 public:
  uint64_t scratch_size() const { return scratch_size_; }

  // Whether it can be launched in that lane's own slot now. For the scheduler thread.
  virtual bool SuitsOwnSlot(uint32_t /*lane*/) { return true; }

  // Calls do not overlap. `scratch` is the slot's address.
  virtual absl::Status Launch(std::span<const hal::Span> bindings, const Manner& manner,
                              CUdeviceptr scratch, CUstream stream) = 0;

 protected:
  explicit Executable(uint64_t scratch_size) : scratch_size_(scratch_size) {}

 private:
  uint64_t scratch_size_;
};

// The result of Prepare. It is launched step by step unless it keeps graphs.
class PlanExecutable final : public Executable {
 public:
  // `claim` is for the program's scratch. Unless `overlap`, no kernel starts before the last ends.
  PlanExecutable(const Context& context, Recorder& recorder, Program program,
                 hal::Scratch::Claim claim, bool overlap);
  ~PlanExecutable() override { context_.Bind(); }

  const Program& program() const { return program_; }

  // Up to `capacity` for each slot and form.
  void KeepGraphs(size_t capacity) { capacity_ = capacity; }
  // `point` outlives this.
  void AllowYielding(const YieldPoint& point, Duration spacing);

  absl::Status Launch(std::span<const hal::Span> bindings, const Manner& manner,
                      CUdeviceptr scratch, CUstream stream) override;

 private:
  enum class Form { kPlain, kYielding, kUrgent };

  const Context& context_;
  Recorder& recorder_;
  const Program program_;
  const hal::Scratch::Claim claim_;
  const bool overlap_;
  size_t capacity_ = 0;
  const YieldPoint* yield_point_ = nullptr;
  Duration yield_spacing_ = {};
  // Made at the first launch that yields.
  std::optional<Program> yielding_;
  // By slot.
  std::map<std::pair<uint32_t, Form>, GraphCache> graphs_;
};

}  // namespace shunter::cuda
