#include "backends/cuda/model_lanes.h"

#include <algorithm>
#include <iterator>

#include "backends/cuda/memory.h"
#include "backends/onnx/session.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

onnx::Site::Address Locate(const hal::Span& span) {
  const auto& memory = *static_cast<const Memory*>(span.memory);
  if (memory.on_host()) return {memory.host_address() + span.offset};
  return {reinterpret_cast<std::byte*>(AddressOf(span)), /*on_gpu=*/true};
}

absl::Status Copy(CUstream stream, void* to, const void* from, size_t size) {
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to),
                            reinterpret_cast<CUdeviceptr>(from), size, stream));
  return CUDA_CALL(cuStreamSynchronize, stream);
}

// The provider waits for the whole context when it makes a session, and when it ends one. It does
// so after a failed CUDA call too, which a run cannot guard against without stopping every capture.
class Model final : public hal::Model {
 public:
  explicit Model(const Context& context) : context_(context) {}

  ~Model() override {
    context_.Bind();
    const std::lock_guard lock(CaptureMutex());
    instances_.clear();
  }

  absl::Status AddInstance(const onnx::Runtime& runtime, const hal::ModelSource& source) {
    Instance& instance = instances_.emplace_back();
    ASSIGN_OR_RETURN(instance.stream, CreateStream());
    CUstream stream = instance.stream.get();
    const onnx::Site::Gpu gpu = {context_.card().device, stream, std::bind_front(&Copy, stream)};
    const std::lock_guard lock(CaptureMutex());
    ASSIGN_OR_RETURN(instance.session,
                     onnx::Session::Create(runtime, source, {.locate = &Locate, .gpu = gpu}));
    return absl::OkStatus();
  }

  absl::Status Run(const hal::Infer& infer) {
    const auto taken =
        std::ranges::find_if(instances_, [](Instance& one) { return !one.busy.exchange(true); });
    if (taken == instances_.end()) return absl::InternalError("the model has no free instance");
    taken->session->Run(infer.calls, infer.outcomes);
    // A run that has failed may have left work behind, which uses its callers' memory.
    const absl::Status status = CUDA_CALL(cuStreamSynchronize, taken->stream.get());
    taken->busy = false;
    return status;
  }

 private:
  struct Instance {
    Stream stream;
    std::unique_ptr<onnx::Session> session;
    std::atomic<bool> busy = false;
  };

  const Context& context_;
  std::deque<Instance> instances_;
};

}  // namespace

absl::StatusOr<const onnx::Runtime*> ModelLanes::OpenRuntime() {
  const std::lock_guard lock(runtime_mutex_);
  if (runtime_) return runtime_.get();
  // The provider asks the loader for these by name, and names any that it needs and lacks.
  for (const char* name :
       {"libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10",
        "libcufft.so.12", "libnvrtc.so.13", "libcudnn.so.9"}) {
    const SharedLibrary library(name);
  }
  // Operators that the provider lacks run on the lane's own thread.
  ASSIGN_OR_RETURN(runtime_, onnx::Runtime::Open(/*threads=*/1));
  return runtime_.get();
}

absl::StatusOr<std::unique_ptr<hal::Model>> ModelLanes::Load(const hal::ModelSource& source) {
  ASSIGN_OR_RETURN(const onnx::Runtime* runtime, OpenRuntime());
  auto model = std::make_unique<Model>(context_);
  for (uint32_t index = 0; index < std::max(source.instances, 1U); ++index) {
    RETURN_IF_ERROR(model->AddInstance(*runtime, source));
  }
  return model;
}

hal::Ticket ModelLanes::Issue(uint32_t lane, std::span<const hal::Operation> operations,
                              bool timed) {
  Lane& chosen = lanes_[lane - first_lane_];
  const hal::Ticket ticket = {lane, ++chosen.issued};
  chosen.thread.Post([this, ticket, operations, timed] { Run(ticket, operations, timed); });
  return ticket;
}

void ModelLanes::Run(hal::Ticket ticket, std::span<const hal::Operation> operations, bool timed) {
  context_.Bind();
  const Time start = timed ? Clock::now() : Time();
  absl::Status status;
  for (const hal::Operation& operation : operations) {
    const auto& infer = std::get<hal::Infer>(operation);
    status.Update(static_cast<Model&>(*infer.model).Run(infer));
  }
  if (!status.ok()) context_.Probe();
  std::unique_lock lock(mutex_);
  completions_.push_back({ticket, context_.lost() ? context_.health() : status});
  if (timed) completions_.back().times = {start, Clock::now()};
  has_completions_ = true;
  lock.unlock();
  wake_();
}

void ModelLanes::Poll(std::vector<hal::Completion>& completions) {
  if (!has_completions_) return;
  const std::lock_guard lock(mutex_);
  std::ranges::move(completions_, std::back_inserter(completions));
  completions_.clear();
  has_completions_ = false;
}

}  // namespace shunter::cuda
