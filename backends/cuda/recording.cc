#include "backends/cuda/recording.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// Patching happens on the scheduler thread, at a few microseconds a step.
constexpr int64_t kMostPatchedSteps = 64;

using Nodes = std::vector<CUgraphNode>;

absl::StatusOr<Nodes> NodesOf(CUgraph graph) {
  size_t count = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuGraphGetNodes, graph, nullptr, &count));
  Nodes nodes(count);
  if (count > 0) RETURN_IF_ERROR(CUDA_CALL(cuGraphGetNodes, graph, nodes.data(), &count));
  return nodes;
}

// Launches a step into a capture, and gives the nodes that it added.
absl::StatusOr<Nodes> CaptureNodes(const Program& program, const Step& step, const Frame& frame,
                                   const Target& target) {
  ASSIGN_OR_RETURN(const CaptureState state, CaptureStateOf(target.stream));
  ASSIGN_OR_RETURN(const Nodes before, NodesOf(state.graph));
  RETURN_IF_ERROR(program.Launch(step, frame, target));
  ASSIGN_OR_RETURN(Nodes nodes, NodesOf(state.graph));
  const absl::flat_hash_set<CUgraphNode> old(before.begin(), before.end());
  std::erase_if(nodes, [&](CUgraphNode node) { return old.contains(node); });
  return nodes;
}

bool IsKernel(CUgraphNode node) {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  Cu().cuGraphNodeGetType(node, &type);
  return type == CU_GRAPH_NODE_TYPE_KERNEL;
}

absl::Status CopyArguments(CUgraphNode from, CUgraphNode to, CUgraphExec executable) {
  CUDA_KERNEL_NODE_PARAMS fresh = {};
  CUDA_KERNEL_NODE_PARAMS old = {};
  RETURN_IF_ERROR(CUDA_CALL(cuGraphKernelNodeGetParams, from, &fresh));
  RETURN_IF_ERROR(CUDA_CALL(cuGraphKernelNodeGetParams, to, &old));
  if (fresh.func != old.func) return absl::AbortedError("a library chose another kernel");
  return CUDA_CALL(cuGraphExecKernelNodeSetParams, executable, to, &fresh);
}

}  // namespace

// Branches need no streams of their own: each step's dependencies are set just before it.
absl::Status CaptureBranches(const Program& program, CUstream stream,
                             const std::function<absl::Status(const Step&)>& launch) {
  std::vector<Nodes> tails;
  for (const Step& step : program.steps) {
    Nodes after;
    for (uint32_t earlier : step.placement.after) {
      after.insert(after.end(), tails[earlier].begin(), tails[earlier].end());
    }
    if (!tails.empty() && after != tails.back()) {
      RETURN_IF_ERROR(CUDA_CALL(cuStreamUpdateCaptureDependencies, stream, after.data(), nullptr,
                                after.size(), CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    }
    RETURN_IF_ERROR(launch(step));
    ASSIGN_OR_RETURN(CaptureState state, CaptureStateOf(stream));
    tails.push_back(std::move(state.tail));
  }
  // A capture may end only once every branch has joined its stream.
  for (const Step& step : program.steps) {
    for (uint32_t earlier : step.placement.after) tails[earlier].clear();
  }
  Nodes ends;
  for (const Nodes& tail : tails) ends.insert(ends.end(), tail.begin(), tail.end());
  return CUDA_CALL(cuStreamUpdateCaptureDependencies, stream, ends.data(), nullptr, ends.size(),
                   CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

absl::StatusOr<std::unique_ptr<Recording>> Recording::Record(const Program& program,
                                                             const Frame& frame, CUstream stream) {
  auto recording = std::make_unique<Recording>(program, frame);
  ASSIGN_OR_RETURN(recording->graph_,
                   Capture(stream, [&] { return recording->CaptureSteps(stream); }));
  ASSIGN_OR_RETURN(recording->executable_, InstantiateAndUpload(recording->graph_.get(), stream));
  return recording;
}

absl::Status Recording::CaptureSteps(CUstream stream) {
  const auto is_bound = [&](const Step& step) {
    return std::ranges::any_of(
        step.operands, [&](const Location& operand) { return operand.base < frame_.size() - 1; });
  };
  patchable_ = std::ranges::count_if(program_.steps, is_bound) <= kMostPatchedSteps;
  const Target target = {stream, Purpose::kRecord};
  return CaptureBranches(program_, stream, [&](const Step& step) -> absl::Status {
    if (!patchable_ || !is_bound(step)) return program_.Launch(step, frame_, target);
    ASSIGN_OR_RETURN(Nodes nodes, CaptureNodes(program_, step, frame_, target));
    patchable_ = std::ranges::all_of(nodes, IsKernel);
    bound_steps_.push_back({&step, std::move(nodes)});
    return absl::OkStatus();
  });
}

absl::Status Recording::Patch(const Frame& frame, CUstream stream, const CapturePermit& permit) {
  const absl::Status status = PatchSteps(frame, stream, permit);
  patchable_ = status.ok();
  frame_ = status.ok() ? frame : Frame();
  return status;
}

// A library's kernel arguments are opaque, so the steps are captured again and their arguments
// copied across.
absl::Status Recording::PatchSteps(const Frame& frame, CUstream stream,
                                   const CapturePermit& permit) {
  const auto moved = [&](const Location& operand) {
    return operand.base != Location::kAbsolute && frame[operand.base] != frame_[operand.base];
  };
  Nodes from;
  Nodes to;
  const auto capture_moved_steps = [&]() -> absl::Status {
    for (const auto& [step, nodes] : bound_steps_) {
      if (std::ranges::none_of(step->operands, moved)) continue;
      ASSIGN_OR_RETURN(const Nodes fresh,
                       CaptureNodes(program_, *step, frame, {stream, Purpose::kPatch}));
      if (fresh.size() != nodes.size()) return absl::AbortedError("a library chose other kernels");
      from.insert(from.end(), fresh.begin(), fresh.end());
      to.insert(to.end(), nodes.begin(), nodes.end());
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Graph graph, Capture(stream, capture_moved_steps, permit));
  for (size_t index = 0; index < from.size(); ++index) {
    RETURN_IF_ERROR(CopyArguments(from[index], to[index], executable_.get()));
  }
  return absl::OkStatus();
}

}  // namespace shunter::cuda
