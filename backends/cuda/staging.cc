#include "backends/cuda/staging.h"

#include <utility>

#include "backends/cuda/elementwise.h"
#include "backends/cuda/memory.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// The work around a core.
struct Stages {
  // By slot: where a temporary lies in the workspace, and what fills it.
  std::array<std::optional<uint64_t>, kSlots> offsets;
  std::array<std::shared_ptr<Operator>, kSlots> packers;
  std::shared_ptr<Operator> finisher;
  uint64_t temporary_size = 0;
};

absl::StatusOr<Stages> StagesBetween(Jit& jit, const Operands& whole, const Operands& core) {
  Stages stages;
  for (Slot slot : {kLeft, kRight, kOut}) {
    if (!core[slot].temporary) continue;
    stages.offsets[slot] = stages.temporary_size;
    stages.temporary_size += RoundUp(core[slot].Bytes(), hal::kAlignment);
    if (slot == kOut) continue;
    Operands copy;
    copy.tensors[kLeft] = whole[slot];
    copy.tensors[kOut] = core[slot];
    ASSIGN_OR_RETURN(stages.packers[slot], MakeElementwise(jit, copy));
  }
  Operands rest = whole;
  rest[kLeft] = core[kOut];
  for (Slot slot : {kBias, kExtra}) {
    if (core.has(slot)) rest.tensors[slot].reset();
  }
  if (core.activation == whole.activation) rest.activation = hal::Activation::kIdentity;
  if (rest.HasEpilogue() || core[kOut].temporary) {
    ASSIGN_OR_RETURN(stages.finisher, MakeElementwise(jit, rest));
  }
  return stages;
}

class StagedOperator final : public Operator {
 public:
  StagedOperator(Stages stages, std::shared_ptr<const Operator> core)
      : stages_(std::move(stages)), core_(std::move(core)) {}

  uint64_t workspace_size() const override {
    return stages_.temporary_size + core_->workspace_size();
  }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr workspace,
                      const Target& target) const override {
    std::array<CUdeviceptr, kSlots> inner = {};
    for (size_t slot = 0; slot < kSlots; ++slot) {
      inner[slot] = stages_.offsets[slot] ? workspace + *stages_.offsets[slot] : operands[slot];
      if (stages_.packers[slot] == nullptr) continue;
      const std::array<CUdeviceptr, kSlots> copy = {operands[slot], 0, 0, 0, inner[slot]};
      RETURN_IF_ERROR(stages_.packers[slot]->Launch(copy, 0, target));
    }
    RETURN_IF_ERROR(core_->Launch(inner, workspace + stages_.temporary_size, target));
    if (stages_.finisher == nullptr) return absl::OkStatus();
    inner[kLeft] = inner[kOut];
    inner[kOut] = operands[kOut];
    return stages_.finisher->Launch(inner, 0, target);
  }

 private:
  Stages stages_;
  std::shared_ptr<const Operator> core_;
};

}  // namespace

Operands WithoutEpilogue(Operands operands) {
  // The product must not overwrite an addend that has yet to be read.
  if (std::exchange(operands.in_place, false)) operands[kOut].temporary = true;
  operands.tensors[kBias].reset();
  operands.tensors[kExtra].reset();
  operands.activation = hal::Activation::kIdentity;
  return operands;
}

Family Staged(std::string name, int tier, Jit& jit, const Operands& whole, const Operands& core,
              CoreBuilder build) {
  return {std::move(name), tier,
          [&jit, whole, core, build = std::move(build)](const std::string& wanted) -> Candidates {
            ASSIGN_OR_RETURN(std::vector<Candidate> candidates, build(core, wanted));
            ASSIGN_OR_RETURN(const Stages stages, StagesBetween(jit, whole, core));
            for (Candidate& candidate : candidates) {
              candidate.action = std::make_shared<StagedOperator>(stages, candidate.action);
            }
            return candidates;
          }};
}

Family EpilogueOnly(Jit& jit, const Operands& whole) {
  Operands epilogue = whole;
  epilogue.tensors[kLeft].reset();
  return {"epilogue", 0, [&jit, epilogue](const std::string& /*wanted*/) -> Candidates {
            ASSIGN_OR_RETURN(std::shared_ptr<Operator> action, MakeElementwise(jit, epilogue));
            return std::vector<Candidate>{{"only", std::move(action)}};
          }};
}

}  // namespace shunter::cuda
