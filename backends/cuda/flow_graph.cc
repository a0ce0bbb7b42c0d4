#include "backends/cuda/flow_graph.h"

#include <cstddef>
#include <span>

#include "backends/cuda/recording.h"
#include "base/status.h"
#include "kernels/cuda/sources.h"

namespace shunter::cuda {
namespace {

// flow.ptx counts on these.
static_assert(offsetof(FlowRegisters, state.stage) == 0 &&
              offsetof(FlowRegisters, state.capped) == 4);

class FlowBuilder {
 public:
  using Handle = CUgraphConditionalHandle;

  FlowBuilder(const Context& context, const FlowKernels& kernels, const ByteMover& byte_mover,
              const FlowLayout& layout, CUdeviceptr scratch, CUstream stream)
      : context_(context),
        kernels_(kernels),
        byte_mover_(byte_mover),
        layout_(layout),
        scratch_(scratch),
        target_{stream, Purpose::kRecord} {}

  absl::Status Build(CUgraph graph) {
    ASSIGN_OR_RETURN(going_, CreateHandle(graph));
    ASSIGN_OR_RETURN(choice_, CreateHandle(graph));
    std::span<CUgraph> loop;
    RETURN_IF_ERROR(CaptureInto(graph, target_.stream, [&]() -> absl::Status {
      const uint64_t slice = std::chrono::nanoseconds(hal::Flow::kSlice).count();
      RETURN_IF_ERROR(MoveState(layout_.registers, layout_.state));
      RETURN_IF_ERROR(kernels_.begin.Call(kOneBlock, target_, layout_.registers, deadline(), slice,
                                          stages(), going_, choice_));
      ASSIGN_OR_RETURN(loop, AddConditional(going_, CU_GRAPH_COND_TYPE_WHILE, 1));
      return MoveState(layout_.state, layout_.registers);
    }));
    std::span<CUgraph> branches;
    RETURN_IF_ERROR(CaptureInto(loop[0], target_.stream, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(branches, AddConditional(choice_, CU_GRAPH_COND_TYPE_SWITCH, stages()));
      return absl::OkStatus();
    }));
    for (uint32_t index = 0; index < stages(); ++index) {
      RETURN_IF_ERROR(AddStage(index, branches[index]));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr Extent kOneBlock = {1, 1, 1};

  uint32_t stages() const { return layout_.stages.size(); }
  CUdeviceptr deadline() const { return layout_.registers + offsetof(FlowRegisters, deadline); }

  absl::Status AddStage(uint32_t index, CUgraph body) {
    const FlowLayout::Stage& stage = layout_.stages[index];
    const bool returns =
        stage.next == index || (stage.condition_size != 0 && stage.otherwise == index);
    Handle again = 0;
    if (returns) {
      ASSIGN_OR_RETURN(again, CreateHandle(body));
      RETURN_IF_ERROR(CaptureInto(body, target_.stream, [&]() -> absl::Status {
        RETURN_IF_ERROR(kernels_.enter.Call(kOneBlock, target_, again));
        ASSIGN_OR_RETURN(const auto loop, AddConditional(again, CU_GRAPH_COND_TYPE_WHILE, 1));
        body = loop[0];
        return absl::OkStatus();
      }));
    }
    return CaptureInto(body, target_.stream, [&] {
      if (stage.program != nullptr) RETURN_IF_ERROR(AddSteps(stage));
      return kernels_.advance.Call(
          kOneBlock, target_, layout_.registers, deadline(), stage.condition, stage.condition_size,
          stage.passes, uint32_t{stage.repeats}, stage.cap, index, stage.next, stage.otherwise,
          stages(), going_, choice_, uint32_t{returns}, again);
    });
  }

  absl::Status AddSteps(const FlowLayout::Stage& stage) const {
    Frame frame = stage.bindings;
    frame.push_back(scratch_);
    return CaptureBranches(*stage.program, target_.stream, [&](const Step& step) {
      return stage.program->Launch(step, frame, target_);
    });
  }

  absl::Status MoveState(CUdeviceptr to, CUdeviceptr from) const {
    return byte_mover_.Move(to, from, sizeof(hal::Flow::State), 0, target_);
  }

  absl::StatusOr<Handle> CreateHandle(CUgraph graph) const {
    Handle handle = 0;
    RETURN_IF_ERROR(
        CUDA_CALL(cuGraphConditionalHandleCreate, &handle, graph, context_.handle(), 0, 0));
    return handle;
  }

  // Appends a node to the capture, and gives its empty bodies, which it owns.
  absl::StatusOr<std::span<CUgraph>> AddConditional(Handle handle, CUgraphConditionalNodeType type,
                                                    uint32_t bodies) const {
    ASSIGN_OR_RETURN(const CaptureState state, CaptureStateOf(target_.stream));
    CUgraphNodeParams parameters = {};
    parameters.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    parameters.conditional = {
        .handle = handle, .type = type, .size = bodies, .ctx = context_.handle()};
    CUgraphNode node = nullptr;
    RETURN_IF_ERROR(CUDA_CALL(cuGraphAddNode, &node, state.graph, state.tail.data(), nullptr,
                              state.tail.size(), &parameters));
    RETURN_IF_ERROR(CUDA_CALL(cuStreamUpdateCaptureDependencies, target_.stream, &node, nullptr, 1,
                              CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    return std::span(parameters.conditional.phGraph_out, bodies);
  }

  const Context& context_;
  const FlowKernels& kernels_;
  const ByteMover& byte_mover_;
  const FlowLayout& layout_;
  const CUdeviceptr scratch_;
  const Target target_;
  Handle going_ = 0;
  Handle choice_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<FlowKernels>> FlowKernels::Load(const Card& card) {
  auto kernels = std::make_unique<FlowKernels>();
  ASSIGN_OR_RETURN(kernels->module, LoadModule(KernelText("flow.ptx")));
  CUmodule module = kernels->module.get();
  ASSIGN_OR_RETURN(kernels->begin.handle, FindFunction(card, module, "flow_begin"));
  ASSIGN_OR_RETURN(kernels->enter.handle, FindFunction(card, module, "flow_enter"));
  ASSIGN_OR_RETURN(kernels->advance.handle, FindFunction(card, module, "flow_advance"));
  return kernels;
}

absl::StatusOr<FlowGraph> FlowGraph::Record(const Context& context, const FlowKernels& kernels,
                                            const ByteMover& byte_mover, const FlowLayout& layout,
                                            CUdeviceptr scratch, CUstream stream) {
  CUgraph graph = nullptr;
  RETURN_IF_ERROR(CUDA_CALL(cuGraphCreate, &graph, 0));
  FlowGraph result = {Graph(graph)};
  RETURN_IF_ERROR(FlowBuilder(context, kernels, byte_mover, layout, scratch, stream).Build(graph));
  ASSIGN_OR_RETURN(result.executable, InstantiateAndUpload(graph, stream));
  return result;
}

}  // namespace shunter::cuda
