#include "backends/cuda/convolution.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/hopper_product.h"
#include "backends/cuda/operation_graph.h"
#include "backends/cuda/staging.h"

namespace shunter::cuda {
namespace {

constexpr Cudnn::Search kWideSearch = {.most_precompiled = 16};
constexpr Cudnn::Search kNarrowSearch = {.most_precompiled = 6};

// Axes from the innermost.
Shape AxisOrder(size_t rank, bool channels_last) {
  Shape order;
  for (size_t axis = rank - 1; axis >= 2; --axis) order.push_back(axis);
  order.insert(channels_last ? order.begin() : order.end(), 1);
  order.push_back(0);
  return order;
}

bool IsChannelsLast(const Operands& operands) {
  for (Slot slot : {kLeft, kOut, kRight}) {
    const Tensor& tensor = operands[slot];
    const bool has_area = tensor.Elements() > tensor.shape[0] * tensor.shape[1];
    if (tensor.shape[1] > 1 && has_area) return tensor.strides[1] == 1;
  }
  return true;
}

// cuDNN tells a layout from all of its strides, even those of axes of extent 1.
void SettleUnusedStrides(Tensor& tensor, const Shape& order) {
  int64_t next = 1;
  for (int64_t axis : order) {
    if (tensor.shape[axis] == 1) tensor.strides[axis] = next;
    next = tensor.strides[axis] * tensor.shape[axis];
  }
}

void Describe(OperationGraph& graph, const Operands& operands, const Window& window,
              const Shape& order) {
  const bool activates = operands.activation == hal::Activation::kRelu;
  int later = int{operands.has(kExtra)} + int{operands.has(kBias)} + int{activates};
  const auto next = [&] {
    return later-- > 0 ? graph.Virtual(operands[kOut]) : graph.Operand(kOut, operands[kOut]);
  };
  const auto input = graph.Operand(kLeft, operands[kLeft]);
  const auto filter = graph.Operand(kRight, operands[kRight]);
  // The precompiled engines match this order of operations.
  auto value = graph.Convolve(input, filter, window, next());
  if (operands.has(kExtra)) {
    const auto addend = graph.Operand(kExtra, operands[kExtra]);
    value = graph.Pointwise(CUDNN_POINTWISE_ADD, {value, addend}, next());
  }
  if (operands.has(kBias)) {
    Tensor channels = operands[kBias];
    std::ranges::fill(channels.shape, 1);
    channels.shape[1] = operands[kOut].shape[1];
    SettleUnusedStrides(channels, order);
    const auto bias = graph.Operand(kBias, channels);
    value = graph.Pointwise(CUDNN_POINTWISE_ADD, {value, bias}, next());
  }
  if (activates) graph.Pointwise(CUDNN_POINTWISE_RELU_FWD, {value}, next());
}

// [n, c, spatial...] as [1, pixels, c], if the pixels are evenly spaced.
std::optional<Tensor> AsRows(Tensor tensor) {
  const Shape order = AxisOrder(tensor.shape.size(), /*channels_last=*/true);
  SettleUnusedStrides(tensor, order);
  const int64_t row_stride = tensor.strides.back();
  int64_t rows = 1;
  for (int64_t axis : std::span(order).subspan(1)) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != rows * row_stride) return std::nullopt;
    rows *= tensor.shape[axis];
  }
  if (tensor.strides[1] != 1) return std::nullopt;
  tensor.shape = {1, rows, tensor.shape[1]};
  tensor.strides = {0, row_stride, 1};
  return tensor;
}

// Turns the result, the bias and the addend into matrices with a row for each pixel.
std::optional<Operands> WithResultAsRows(Operands operands) {
  for (Slot slot : {kExtra, kOut}) {
    if (!operands.has(slot)) continue;
    operands.tensors[slot] = AsRows(operands[slot]);
    if (!operands.has(slot)) return std::nullopt;
  }
  if (operands.has(kBias)) {
    operands[kBias].shape = operands[kOut].shape;
    operands[kBias].strides = {0, 0, 1};
  }
  return operands;
}

// A channels-last convolution with a window of one pixel is a matrix product.
std::optional<Operands> AsGemm(Operands operands, const Window& window) {
  Tensor& filter = operands[kRight];
  const int64_t channels = operands[kLeft].shape[1];
  if (filter.shape[1] != channels || filter.Elements() != filter.shape[0] * channels ||
      std::ranges::max(window.stride) != 1 || std::ranges::max(window.padding) != 0) {
    return std::nullopt;
  }
  filter.shape = {1, channels, filter.shape[0]};
  filter.strides = {0, filter.strides[1], filter.strides[0]};
  operands.tensors[kLeft] = AsRows(operands[kLeft]);
  return operands.has(kLeft) ? WithResultAsRows(operands) : std::nullopt;
}

}  // namespace

Problem ConvolutionProblem(Toolbox& toolbox, Operands operands, const Window& window) {
  const size_t rank = operands[kOut].shape.size();
  const Shape order = AxisOrder(rank, IsChannelsLast(operands));
  for (Slot slot : {kLeft, kRight, kExtra, kOut}) {
    if (operands.has(slot)) SettleUnusedStrides(operands[slot], order);
  }
  Problem problem = {absl::StrCat("convolution ", operands.Describe(),
                                  " stride=", absl::StrJoin(window.stride, ","),
                                  " padding=", absl::StrJoin(window.padding, ","),
                                  " dilation=", absl::StrJoin(window.dilation, ","),
                                  " cudnn=", CudnnVersion(), " cublaslt=", CublasLtVersion()),
                     operands};
  if (operands[kLeft].Elements() == 0 || operands[kRight].Elements() == 0) {
    problem.families = {EpilogueOnly(toolbox.jit, operands)};
    return problem;
  }
  if (const std::optional<Operands> gemm = AsGemm(operands, window)) {
    problem.families = GemmProblem(toolbox, *gemm, 1).families;
  } else if (const std::optional<Operands> rows = WithResultAsRows(operands)) {
    AddHopperProducts(toolbox, {*rows, 1, window}, problem.families);
  }

  const auto add = [&](const char* name, int tier, const Operands& core, const Shape& layout,
                       const Cudnn::Search& search) {
    problem.families.push_back(
        Staged(name, tier, toolbox.jit, operands, core,
               [&toolbox, window, layout, search](const Operands& part, const std::string& wanted) {
                 const auto describe = [&](OperationGraph& graph) {
                   Describe(graph, part, window, layout);
                 };
                 return toolbox.cudnn.Build(part, describe, search, wanted);
               }));
  };
  // Only dense tensors of one layout go to cuDNN as they are; the rest are copied.
  const auto arrange = [&](Operands core, const Shape& layout, bool copy_all) {
    for (Slot slot : {kLeft, kRight, kOut}) {
      const Tensor dense = TemporaryLike(core[slot], layout);
      if (copy_all || core[slot].strides != dense.strides) core[slot] = dense;
    }
    return core;
  };
  const Operands bare = WithoutEpilogue(operands);
  Operands fused = arrange(operands, order, /*copy_all=*/false);
  if (fused.activation != hal::Activation::kRelu) fused.activation = hal::Activation::kIdentity;
  const bool fuses = fused.HasEpilogue() && !fused[kOut].temporary;
  if (fuses) add("cudnn_fused", 0, fused, order, kWideSearch);
  add("cudnn", 0, arrange(bare, order, /*copy_all=*/false), order,
      fuses ? kNarrowSearch : kWideSearch);
  for (const bool channels_last : {true, false}) {
    const Shape layout = AxisOrder(rank, channels_last);
    add(channels_last ? "cudnn_staged" : "cudnn_planar", channels_last ? 1 : 2,
        arrange(bare, layout, /*copy_all=*/true), layout, kNarrowSearch);
  }
  return problem;
}

}  // namespace shunter::cuda
