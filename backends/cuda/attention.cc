#include "backends/cuda/attention.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/operation_graph.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// The limits and the block of keys of attention_tiled.cu.
constexpr int64_t kMostTiledDepth = 128;
constexpr int64_t kKeysPerTile = 64;
constexpr uint64_t kMostRowBlocks = std::numeric_limits<int32_t>::max();

struct Call {
  Operands operands;
  double scale = 1;
  bool causal = false;

  int64_t queries() const { return operands[kLeft].shape[2]; }
  int64_t keys() const { return operands[kRight].shape[2]; }
  int64_t depth() const { return operands[kLeft].shape[3]; }
  int64_t value_depth() const { return operands[kOut].shape[3]; }
  // Over the whole batch.
  int64_t heads() const { return operands[kOut].shape[0] * operands[kOut].shape[1]; }
};

// As in element.cuh.
struct AttentionShape {
  // By slot: batch, head and row.
  std::array<std::array<int64_t, 3>, kSlots> strides = {};
  int64_t batch, heads, heads_per_key, queries, keys, depth, value_depth, causal;
  double scale;
};

class AttentionKernel final : public Operator {
 public:
  AttentionKernel(const Function& function, uint64_t blocks, const Call& call)
      : function_(function), blocks_(blocks) {
    const Shape& out = call.operands[kOut].shape;
    shape_ = {.batch = out[0],
              .heads = out[1],
              .heads_per_key = out[1] / call.operands[kRight].shape[1],
              .queries = call.queries(),
              .keys = call.keys(),
              .depth = call.depth(),
              .value_depth = call.value_depth(),
              .causal = call.causal,
              .scale = call.scale};
    for (size_t slot = 0; slot < kSlots; ++slot) {
      if (const std::optional<Tensor>& tensor = call.operands.tensors[slot]) {
        std::copy_n(tensor->strides.begin(), 3, shape_.strides[slot].begin());
      }
    }
  }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr /*workspace*/,
                      const Target& target) const override {
    return function_.Call({blocks_, 1, 1}, target, operands[kLeft], operands[kRight],
                          operands[kExtra], operands[kBias], operands[kOut], shape_);
  }

 private:
  Function function_;
  uint32_t blocks_;
  AttentionShape shape_;
};

// One warp per query, for any type and layout.
Candidates BuildGeneral(Toolbox& toolbox, const Call& call) {
  constexpr uint32_t kWarps = 4;
  ASSIGN_OR_RETURN(Function function,
                   toolbox.jit.Get("attention_general", call.operands.type(), {}));
  function.block = {32 * kWarps, 1, 1};
  const uint64_t blocks = std::min(DivideUp(call.heads() * call.queries(), kWarps), kMostRowBlocks);
  return std::vector<Candidate>{
      {"only", std::make_shared<AttentionKernel>(function, blocks, call)}};
}

Candidates BuildTiled(Toolbox& toolbox, const Call& call) {
  const int depth = RoundUp(std::max(call.depth(), call.value_depth()), 32);
  const bool has_bias = call.operands.has(kBias);
  const bool paired = has_bias && call.operands[kBias].RowAlignment() >= 4 && call.keys() % 2 == 0;
  ASSIGN_OR_RETURN(Function function,
                   toolbox.jit.Get("attention_tiled", call.operands.type(),
                                   {{"DEPTH", depth}, {"BIAS_WIDTH", paired ? 2 : int{has_bias}}}));
  std::vector<Candidate> candidates;
  for (const uint32_t warps : {4, 8, 2}) {
    function.block = {32 * warps, 1, 1};
    function.shared_bytes = (16 * warps + 4 * kKeysPerTile) * (depth + 8) * 2;
    const uint64_t blocks = call.heads() * DivideUp(call.queries(), 16 * warps);
    if (blocks > kMostRowBlocks) continue;
    candidates.push_back(
        {absl::StrCat(warps), std::make_shared<AttentionKernel>(function, blocks, call)});
  }
  return candidates;
}

// cuDNN finds a fused kernel only for this pattern of operations.
void Describe(OperationGraph& graph, const Call& call) {
  const auto operand = [&](Slot slot) {
    Tensor tensor = call.operands[slot];
    // Axes of extent 1 get strides that every engine accepts.
    for (int axis = 2; axis >= 0; --axis) {
      if (slot == kBias && tensor.strides[axis] == 0) tensor.shape[axis] = 1;
      if (tensor.shape[axis] > 1) continue;
      tensor.strides[axis] = tensor.strides[axis + 1] * tensor.shape[axis + 1];
    }
    if (slot == kRight) {
      std::swap(tensor.shape[2], tensor.shape[3]);
      std::swap(tensor.strides[2], tensor.strides[3]);
    }
    return graph.Operand(slot, tensor);
  };
  const auto rows_of = [&](int64_t length, std::optional<cudnnDataType_t> type = std::nullopt) {
    Tensor layout = call.operands[kOut];
    layout.shape[3] = length;
    return graph.Virtual(TemporaryLike(layout, {3, 2, 1, 0}), type);
  };
  const int64_t keys = call.keys();

  auto scores = graph.Matmul(operand(kLeft), operand(kRight), rows_of(keys));
  scores = graph.Pointwise(CUDNN_POINTWISE_MUL,
                           {scores, graph.Scalar(static_cast<float>(call.scale))}, rows_of(keys));
  if (call.operands.has(kBias)) {
    scores = graph.Pointwise(CUDNN_POINTWISE_ADD, {scores, operand(kBias)}, rows_of(keys));
  }
  if (call.causal) {
    const auto row = graph.IndexAlong(2, scores, rows_of(keys, CUDNN_DATA_INT32));
    const auto column = graph.IndexAlong(3, scores, rows_of(keys, CUDNN_DATA_INT32));
    const auto seen =
        graph.Pointwise(CUDNN_POINTWISE_CMP_GE, {row, column}, rows_of(keys, CUDNN_DATA_BOOLEAN));
    const auto hidden = graph.Scalar(-std::numeric_limits<float>::infinity());
    scores = graph.Pointwise(CUDNN_POINTWISE_BINARY_SELECT, {scores, hidden, seen}, rows_of(keys));
  }
  const auto largest = graph.Reduce(CUDNN_REDUCE_TENSOR_MAX, scores, rows_of(1));
  scores = graph.Pointwise(CUDNN_POINTWISE_SUB, {scores, largest}, rows_of(keys));
  scores = graph.Pointwise(CUDNN_POINTWISE_EXP, {scores}, rows_of(keys));
  const auto sum = graph.Reduce(CUDNN_REDUCE_TENSOR_ADD, scores, rows_of(1));
  const auto logarithm = graph.Pointwise(CUDNN_POINTWISE_LOG, {sum}, rows_of(1));
  graph.Pointwise(CUDNN_POINTWISE_ADD, {largest, logarithm}, rows_of(1));
  scores = graph.Pointwise(CUDNN_POINTWISE_DIV, {scores, sum},
                           rows_of(keys, CudnnTypeOf(call.operands.type())));
  graph.Matmul(scores, operand(kExtra), operand(kOut));
}

bool SuitsTensorCores(const Card& card, const Call& call) {
  const auto aligned = [&](Slot slot) {
    const Tensor& tensor = call.operands[slot];
    const auto whole_vectors = [](int64_t elements) { return elements % 8 == 0; };
    return tensor.alignment == kVectorBytes && whole_vectors(tensor.shape[3]) &&
           std::all_of(tensor.strides.begin(), tensor.strides.begin() + 3, whole_vectors);
  };
  return card.architecture >= 80 && call.operands.is_16_bit() &&
         call.operands[kRight].Elements() > 0 && std::max(call.queries(), call.keys()) < 1 << 30 &&
         std::ranges::all_of(std::array{kLeft, kRight, kExtra, kOut}, aligned);
}

}  // namespace

Problem AttentionProblem(Toolbox& toolbox, const Operands& operands, double scale, bool causal) {
  const Call call = {operands, scale, causal};
  Problem problem = {absl::StrFormat("attention %s scale=%.17g causal=%d cudnn=%d",
                                     operands.Describe(), scale, causal, CudnnVersion()),
                     operands};
  if (SuitsTensorCores(toolbox.card, call)) {
    if (std::max(call.depth(), call.value_depth()) <= kMostTiledDepth) {
      problem.families.push_back(
          {"tiled", 0, [&toolbox, call](const std::string&) { return BuildTiled(toolbox, call); }});
    }
    problem.families.push_back({"cudnn", 0, [&toolbox, call](const std::string& wanted) {
                                  return toolbox.cudnn.Build(
                                      call.operands,
                                      [&](OperationGraph& graph) { Describe(graph, call); },
                                      {.most_precompiled = 1, .most_compiled = 1}, wanted);
                                }});
  }
  problem.families.push_back(
      {"general", 2, [&toolbox, call](const std::string&) { return BuildGeneral(toolbox, call); }});
  return problem;
}

}  // namespace shunter::cuda
