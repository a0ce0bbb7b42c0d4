#include "backends/cuda/cudnn.h"

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "backends/cuda/operation_graph.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

constexpr size_t kMostSuggestions = 64;
// Beyond the size of the operands.
constexpr uint64_t kMostCudnnWorkspace = uint64_t{64} << 20;

using LaunchHandles = std::array<cudnnHandle_t, kPurposes>;

// An engine with its knobs set.
struct Configuration {
  Descriptor descriptor;
  std::string name;
  bool compiles = false;
};

bool IsPreciseAndRepeatable(const Descriptor& engine, DataType type) {
  const auto notes = engine.Get<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::ranges::all_of(notes, [&](cudnnBackendNumericalNote_t note) {
    // For f32, tensor cores mean TF32.
    if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) return type != DataType::kF32;
    if (note == CUDNN_NUMERICAL_NOTE_WINOGRAD) return SizeOf(type) > 2;
    return note != CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS && note != CUDNN_NUMERICAL_NOTE_FFT &&
           note != CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION &&
           note != CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  });
}

std::string NameOf(const Descriptor& configuration, const Descriptor& engine) {
  std::string name;
  const auto append = [&](const char* mark, const auto& values) {
    if (!values.empty()) absl::StrAppend(&name, mark, values[0]);
  };
  append("e", engine.Get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1));
  for (const Descriptor& knob :
       configuration.GetDescriptors(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                    CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, CUDNN_KNOB_TYPE_COUNTS)) {
    append(".", knob.Get<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE,
                                                 CUDNN_TYPE_KNOB_TYPE, 1));
    append("=", knob.Get<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, 1));
  }
  return name;
}

std::vector<Configuration> Suggest(const Descriptor& graph, cudnnBackendHeurMode_t mode,
                                   DataType type) {
  Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristic.Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .Finalize();
  std::vector<Configuration> configurations;
  for (const Descriptor& result : heuristic.GetDescriptors(
           CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kMostSuggestions)) {
    const std::vector<Descriptor> engine =
        result.GetDescriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
    if (engine.empty() || !IsPreciseAndRepeatable(engine[0], type)) continue;
    const auto behaviour = engine[0].Get<cudnnBackendBehaviorNote_t>(
        CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
    configurations.push_back(
        {result, NameOf(result, engine[0]),
         std::ranges::count(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0});
  }
  return configurations;
}

class ExecutionPlan final : public Operator {
 public:
  ExecutionPlan(const LaunchHandles& handles, Descriptor plan,
                std::vector<OperationGraph::Source> sources)
      : handles_(handles), plan_(std::move(plan)), sources_(std::move(sources)) {
    for (int64_t size :
         plan_.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1)) {
      workspace_size_ = size;
    }
  }

  uint64_t workspace_size() const override { return workspace_size_; }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr workspace,
                      const Target& target) const override {
    Shape ids;
    absl::InlinedVector<const void*, 8> pointers;
    for (const OperationGraph::Source& source : sources_) {
      ids.push_back(source.id);
      pointers.push_back(source.slot ? reinterpret_cast<const void*>(operands[*source.slot])
                                     : &source.scalar);
    }
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(),
                  pointers.data())
        .SetIntegers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
        .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace);
    RETURN_IF_ERROR(pack.Finalize().status());
    cudnnHandle_t handle = handles_[static_cast<size_t>(target.purpose)];
    RETURN_IF_ERROR(CUDNN_CALL(cudnnSetStream, handle, target.stream));
    const std::lock_guard lock(mutex_);
    return CUDNN_CALL(cudnnBackendExecute, handle, plan_.get(), pack.get());
  }

 private:
  LaunchHandles handles_;
  // Not every engine may be executed from two threads at once.
  mutable std::mutex mutex_;
  Descriptor plan_;
  std::vector<OperationGraph::Source> sources_;
  uint64_t workspace_size_ = 0;
};

uint64_t WorkspaceLimit(const Operands& operands) {
  uint64_t limit = kMostCudnnWorkspace;
  for (const std::optional<Tensor>& tensor : operands.tensors)
    limit += tensor ? tensor->Bytes() : 0;
  return limit;
}

}  // namespace

size_t CudnnVersion() { return CudnnFunctions().ok() ? CudnnFunctions()->cudnnGetVersion() : 0; }

Cudnn::~Cudnn() {
  spare_handles_.insert(spare_handles_.end(), launch_handles_.begin(), launch_handles_.end());
  for (cudnnHandle_t handle : spare_handles_) {
    if (handle != nullptr) CudnnFunctions()->cudnnDestroy(handle);
  }
}

absl::StatusOr<cudnnHandle_t> Cudnn::TakeHandle() {
  RETURN_IF_ERROR(CudnnFunctions().status());
  const std::lock_guard lock(mutex_);
  for (cudnnHandle_t& handle : launch_handles_) {
    if (handle == nullptr) RETURN_IF_ERROR(CUDNN_CALL(cudnnCreate, &handle));
  }
  cudnnHandle_t handle = nullptr;
  if (spare_handles_.empty()) {
    RETURN_IF_ERROR(CUDNN_CALL(cudnnCreate, &handle));
  } else {
    handle = spare_handles_.back();
    spare_handles_.pop_back();
  }
  return handle;
}

void Cudnn::ReturnHandle(cudnnHandle_t handle) {
  const std::lock_guard lock(mutex_);
  spare_handles_.push_back(handle);
}

Candidates Cudnn::Build(const Operands& operands,
                        const std::function<void(OperationGraph&)>& describe, const Search& search,
                        const std::string& wanted) {
  ASSIGN_OR_RETURN(cudnnHandle_t handle, TakeHandle());
  const absl::Cleanup give_back = [&] { ReturnHandle(handle); };
  OperationGraph builder(operands.type());
  describe(builder);
  const Descriptor graph = builder.Finish(handle);
  RETURN_IF_ERROR(graph.status());

  std::vector<Candidate> candidates;
  std::set<std::string> tried;
  Search left = search;
  absl::Status failure = absl::UnimplementedError("cuDNN has no engine for it");
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const auto& [descriptor, name, compiles] : Suggest(graph, mode, operands.type())) {
      size_t& room = compiles ? left.most_compiled : left.most_precompiled;
      if (room == 0 || (!wanted.empty() && name != wanted) || !tried.insert(name).second) continue;
      Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
          .Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, descriptor);
      if (!plan.Finalize().status().ok()) {
        failure = plan.status();
        continue;
      }
      auto action = std::make_shared<ExecutionPlan>(launch_handles_, plan, builder.sources());
      if (action->workspace_size() > WorkspaceLimit(operands)) continue;
      candidates.push_back({name, std::move(action)});
      --room;
    }
    if (!candidates.empty()) return candidates;
  }
  return failure;
}

}  // namespace shunter::cuda
