#include "backends/cuda/library_call.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "backends/cuda/attention.h"
#include "backends/cuda/convolution.h"
#include "backends/cuda/gemm.h"
#include "backends/hal/memory.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

using Space = hal::Range::Space;

absl::StatusOr<Tensor> TensorOf(const hal::Plan& plan, const hal::View& view) {
  const hal::Range& range = view.range;
  const uint64_t start =
      range.space == Space::kBinding ? plan.bindings[range.index].alignment : hal::kAlignment;
  Tensor tensor = {view.type, view.shape, view.strides,
                   static_cast<uint32_t>(std::gcd(kVectorBytes, std::gcd(start, range.offset))),
                   range.space == Space::kWeight};
  if (tensor.alignment < SizeOf(view.type) && range.size > 0) {
    return absl::InvalidArgumentError(absl::StrCat("a view of ", NameOf(view.type),
                                                   " is aligned to ", tensor.alignment,
                                                   " bytes, but needs ", SizeOf(view.type)));
  }
  // These strides are never used, and would only tell equal problems apart.
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 1) tensor.strides[axis] = 0;
  }
  return tensor;
}

bool StartTogether(const hal::Range& left, const hal::Range& right) {
  return left.space == right.space && left.index == right.index && left.offset == right.offset;
}

// Gives a vector the shape of `out`, repeating it along all but one axis.
void BroadcastBias(Operands& operands, size_t axis) {
  if (!operands.has(kBias)) return;
  Tensor& bias = operands[kBias];
  bias.shape = operands[kOut].shape;
  bias.strides.assign(bias.shape.size(), 0);
  bias.strides[axis] = 1;
}

}  // namespace

bool IsLibraryCall(const hal::Command& command) {
  return std::holds_alternative<hal::Gemm>(command.operation) ||
         std::holds_alternative<hal::Convolution>(command.operation) ||
         std::holds_alternative<hal::Attention>(command.operation);
}

Views ViewsOf(const hal::Command& command) {
  if (const auto* call = std::get_if<hal::Gemm>(&command.operation)) {
    return {call->a, call->b, call->addend, call->bias, call->out};
  }
  if (const auto* call = std::get_if<hal::Convolution>(&command.operation)) {
    return {call->input, call->filter, call->addend, call->bias, call->out};
  }
  const auto& call = std::get<hal::Attention>(command.operation);
  return {call.query, call.key, call.value, call.bias, call.out};
}

absl::StatusOr<Problem> ProblemOf(Toolbox& toolbox, const hal::Plan& plan,
                                  const hal::Command& command) {
  const Views views = ViewsOf(command);
  Operands operands;
  for (size_t slot = 0; slot < kSlots; ++slot) {
    if (!views[slot]) continue;
    ASSIGN_OR_RETURN(operands.tensors[slot], TensorOf(plan, *views[slot]));
  }
  if (const auto* call = std::get_if<hal::Gemm>(&command.operation)) {
    operands.activation = call->activation;
    operands.in_place = call->addend && StartTogether(call->addend->range, call->out.range);
    BroadcastBias(operands, 2);
    return GemmProblem(toolbox, operands, call->alpha);
  }
  if (const auto* call = std::get_if<hal::Convolution>(&command.operation)) {
    operands.activation = call->activation;
    BroadcastBias(operands, 1);
    return ConvolutionProblem(toolbox, operands, {call->stride, call->padding, call->dilation});
  }
  const auto& call = std::get<hal::Attention>(command.operation);
  if (call.bias) std::copy_n(call.out.shape.begin(), 3, operands[kBias].shape.begin());
  return AttentionProblem(toolbox, operands, call.scale, call.causal);
}

}  // namespace shunter::cuda
