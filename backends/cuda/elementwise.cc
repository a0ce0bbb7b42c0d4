#include "backends/cuda/elementwise.h"

#include <algorithm>
#include <numeric>

#include "backends/cuda/memory.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

constexpr uint32_t kThreads = 256;
constexpr uint64_t kMostBlocks = 1 << 20;
constexpr std::array kOrder = {kLeft, kBias, kExtra, kOut};

// As in elementwise.cu. Axes run from the innermost, and operands are in kOrder.
struct Axis {
  int64_t extent = 1;
  std::array<int64_t, kOrder.size()> strides = {};
};
struct Walk {
  std::array<Axis, 5> axes;
  int64_t rank = 0;
  int64_t count = 1;
};

// Follows the output's order in memory, with as few axes as possible.
Walk WalkOf(const Operands& operands) {
  const Tensor& out = operands[kOut];
  Shape order(out.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t axis) { return out.strides[axis]; });
  Walk walk;
  for (int64_t index : order) {
    if (out.shape[index] == 1 || out.strides[index] == 0) continue;
    Axis axis = {out.shape[index]};
    std::ranges::transform(kOrder, axis.strides.begin(), [&](Slot slot) {
      return operands.has(slot) ? operands[slot].strides[index] : 0;
    });
    walk.count *= axis.extent;
    if (walk.rank > 0) {
      Axis& inner = walk.axes[walk.rank - 1];
      const auto continues = [&](int64_t outer, int64_t stride) {
        return outer == stride * inner.extent;
      };
      if (std::ranges::equal(axis.strides, inner.strides, continues)) {
        inner.extent *= axis.extent;
        continue;
      }
    }
    walk.axes[walk.rank++] = axis;
  }
  return walk;
}

// Makes the innermost axis count vectors, if every operand allows it. Gives their width.
int Vectorise(const Operands& operands, Walk& walk) {
  const int width = static_cast<int>(kVectorBytes / SizeOf(operands.type()));
  Axis& inner = walk.axes[0];
  if (inner.extent % width != 0) return 1;
  for (size_t index = 0; index < kOrder.size(); ++index) {
    if (!operands.has(kOrder[index])) continue;
    if (operands[kOrder[index]].alignment < kVectorBytes || inner.strides[index] != 1) return 1;
    for (int64_t axis = 1; axis < walk.rank; ++axis) {
      if (walk.axes[axis].strides[index] % width != 0) return 1;
    }
  }
  inner.extent /= width;
  inner.strides.fill(width);
  walk.count /= width;
  return width;
}

class Elementwise final : public Operator {
 public:
  Elementwise(const Function& function, const Walk& walk, const Operands& operands)
      : function_(function), walk_(walk), activation_(static_cast<int>(operands.activation)) {
    std::ranges::transform(kOrder, present_.begin(), [&](Slot slot) { return operands.has(slot); });
  }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr /*workspace*/,
                      const Target& target) const override {
    std::array<CUdeviceptr, kOrder.size()> addresses = {};
    for (size_t index = 0; index < kOrder.size(); ++index) {
      if (present_[index]) addresses[index] = operands[kOrder[index]];
    }
    const uint32_t blocks = std::min(DivideUp(walk_.count, kThreads), kMostBlocks);
    return function_.Call({blocks, 1, 1}, target, addresses, walk_, activation_);
  }

 private:
  Function function_;
  Walk walk_;
  int activation_;
  std::array<bool, kOrder.size()> present_ = {};
};

}  // namespace

absl::StatusOr<std::shared_ptr<Operator>> MakeElementwise(Jit& jit, const Operands& operands) {
  Walk walk = WalkOf(operands);
  const int width = Vectorise(operands, walk);
  ASSIGN_OR_RETURN(Function function, jit.Get("elementwise", operands.type(), {{"WIDTH", width}}));
  function.block = {kThreads, 1, 1};
  return std::make_shared<Elementwise>(function, walk, operands);
}

}  // namespace shunter::cuda
