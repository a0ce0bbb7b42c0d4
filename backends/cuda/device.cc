#include "backends/cuda/device.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/cuda/library_call.h"
#include "backends/cuda/shared_memory.h"
#include "backends/cuda/translate.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

struct Executable final : hal::Executable {
  Executable(const Context& context, Program program)
      : context(context), program(std::move(program)) {}
  ~Executable() override { context.Bind(); }

  const Context& context;
  Program program;
  bool shares_arena = false;
  std::vector<Arena::Claim> claims;
  // One per compute lane, or none if the program is launched step by step.
  std::deque<GraphCache> graphs;
};

bool OnHost(const hal::Span& span) { return static_cast<const Memory*>(span.memory)->on_host(); }

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const hal::DeviceOptions& options,
                                                     Settings settings) {
  ASSIGN_OR_RETURN(std::unique_ptr<Context> context, Context::Open(options.index));
  auto device = std::make_unique<Device>(std::move(context), settings, options.plain_replay);
  RETURN_IF_ERROR(device->Start(options));
  return device;
}

Device::Device(std::unique_ptr<Context> context, Settings settings, bool plain_replay)
    : context_(std::move(context)),
      settings_(settings),
      plain_replay_(plain_replay),
      kernel_loader_(*context_),
      lanes_(*context_, settings_, [this](const auto& operation, uint32_t lane, CUstream stream) {
        return std::visit([&](const auto& work) { return Launch(work, lane, stream); }, operation);
      }) {
  const Card& card = context_->card();
  info_ = {
      .target = "cuda",
      .description = card.name,
      .uuid = card.uuid,
      .architecture = absl::StrCat("sm_", card.architecture),
      .memory_bytes = card.memory_bytes,
      .numa_node = card.numa_node,
      .capabilities = {.compute_lanes = settings_.compute_lanes,
                       .chains_work = true,
                       .convolution = true,
                       .attention = true},
  };
}

Device::~Device() {
  context_->Bind();
  lanes_.Drain();
}

absl::Status Device::Start(const hal::DeviceOptions& options) {
  RETURN_IF_ERROR(lanes_.Open());
  ASSIGN_OR_RETURN(allocator_, Allocator::Create(*context_));
  ASSIGN_OR_RETURN(byte_mover_, ByteMover::Create(context_->card()));
  toolbox_ = std::make_unique<Toolbox>(context_->card());
  tuner_ = std::make_unique<Tuner>(*context_, *allocator_, options.cache_directory);
  arenas_.resize(settings_.compute_lanes + 1);
  for (std::unique_ptr<Arena>& arena : arenas_) {
    ASSIGN_OR_RETURN(arena, Arena::Create(*context_));
  }
  ASSIGN_OR_RETURN(shared_arena_free_, CreateEvent());
  ASSIGN_OR_RETURN(recorder_.record_stream, CreateStream());
  ASSIGN_OR_RETURN(recorder_.patch_stream, CreateStream());
  if (onnx::Runtime::HasCudaProvider()) {
    info_.capabilities.onnx = true;
    info_.capabilities.model_lanes = settings_.model_lanes;
    model_lanes_ = std::make_unique<ModelLanes>(*context_, settings_.compute_lanes + 1,
                                                settings_.model_lanes, options.wake);
  }
  return absl::OkStatus();
}

template <typename Call>
auto Device::Guarded(const Call& call) -> decltype(call()) {
  RETURN_IF_ERROR(health());
  context_->Bind();
  auto result = call();
  if (!result.ok()) {
    context_->Probe();
    RETURN_IF_ERROR(health());
  }
  return result;
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::Allocate(uint64_t size) {
  return Guarded([&] { return allocator_->AllocateZeroed(size); });
}

absl::StatusOr<hal::SharedMemory> Device::AllocateShared(uint64_t size) {
  return Guarded([&] { return cuda::AllocateShared(*context_, allocator_->stream(), size); });
}

absl::StatusOr<hal::SharedMemory> Device::ImportFd(hal::FdKind kind, int fd, uint64_t size) {
  return Guarded([&] { return ImportShared(*context_, kind, fd, size); });
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::ImportIpcHandle(std::string_view handle,
                                                                     uint64_t size) {
  return Guarded([&] { return cuda::ImportIpcHandle(*context_, handle, size); });
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::ImportHost(std::span<std::byte> bytes) {
  return Guarded([&] { return PinHostMemory(*context_, bytes); });
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::LoadWeight(std::span<const std::byte> bytes) {
  return Guarded([&] { return allocator_->AllocateCopy(bytes); });
}

absl::StatusOr<std::unique_ptr<hal::Kernel>> Device::LoadKernel(const hal::KernelSource& source) {
  return Guarded([&] { return kernel_loader_.Load(source); });
}

absl::StatusOr<std::unique_ptr<hal::Model>> Device::LoadModel(const hal::ModelSource& source) {
  if (!model_lanes_) return hal::Device::LoadModel(source);
  return Guarded([&] { return model_lanes_->Load(source); });
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::Prepare(hal::Plan plan,
                                                                 const hal::Resources& resources) {
  auto executable = Guarded([&] { return MakeExecutable(plan, resources); });
  RETURN_IF_ERROR(WithContext(executable.status(), plan.label));
  return executable;
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::MakeExecutable(
    const hal::Plan& plan, const hal::Resources& resources) {
  if (plan.scratch_size > info_.memory_bytes) {
    return WithContext(OutOfMemory(plan.scratch_size), "scratch");
  }
  ASSIGN_OR_RETURN(Program program, Translate(plan, resources, *byte_mover_, *toolbox_, *tuner_,
                                              plain_replay_ ? 1 : settings_.most_branches));
  auto executable = std::make_unique<Executable>(*context_, std::move(program));

  // Issue may neither wait nor fail, so every lane gets its scratch now.
  const uint64_t scratch_size = executable->program.scratch_size;
  executable->shares_arena = scratch_size > settings_.most_lane_scratch;
  const std::span arenas(arenas_);
  for (const auto& arena :
       executable->shares_arena ? arenas.last(1) : arenas.first(settings_.compute_lanes)) {
    absl::StatusOr<Arena::Claim> claim = arena->Reserve(scratch_size);
    RETURN_IF_ERROR(WithContext(claim.status(), "scratch"));
    executable->claims.push_back(*std::move(claim));
  }

  const bool tiny = plan.commands.size() <= settings_.most_direct_steps &&
                    std::ranges::none_of(plan.commands, IsLibraryCall);
  for (uint32_t lane = 0; lane < settings_.compute_lanes && !tiny && !plain_replay_; ++lane) {
    executable->graphs.emplace_back(*context_, executable->program, recorder_,
                                    settings_.most_graphs);
  }
  return executable;
}

hal::Ticket Device::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                          std::span<const hal::Operation> operations) {
  if (lane > settings_.compute_lanes) return model_lanes_->Issue(lane, operations);
  return lanes_.Issue(lane, waits, operations);
}

void Device::Poll(std::vector<hal::Completion>& completions) {
  lanes_.Poll(completions);
  if (model_lanes_) model_lanes_->Poll(completions);
}

absl::Status Device::Launch(const hal::Run& run, uint32_t lane, CUstream stream) {
  if (lane >= settings_.compute_lanes) return absl::InternalError("the copy lane was given a run");
  auto& executable = static_cast<Executable&>(*run.executable);
  Frame frame;
  for (const hal::Span& binding : run.bindings) frame.push_back(AddressOf(binding));
  frame.push_back((executable.shares_arena ? arenas_.back() : arenas_[lane])->address());

  if (executable.shares_arena) {
    RETURN_IF_ERROR(CUDA_CALL(cuStreamWaitEvent, stream, shared_arena_free_.get(), 0));
  }
  if (executable.graphs.empty()) {
    ++recorder_.counts.stepwise;
    RETURN_IF_ERROR(
        executable.program.LaunchAll(frame, {.stream = stream, .overlap = !plain_replay_}));
  } else {
    RETURN_IF_ERROR(executable.graphs[lane].Launch(frame, stream));
  }
  if (!executable.shares_arena) return absl::OkStatus();
  return CUDA_CALL(cuEventRecord, shared_arena_free_.get(), stream);
}

absl::Status Device::Launch(const hal::Transfer& transfer, uint32_t /*lane*/, CUstream stream) {
  const auto& [from, to] = transfer;
  if (to.size == 0) return absl::OkStatus();
  if (OnHost(from) && OnHost(to)) {
    return byte_mover_->Move(AddressOf(to), AddressOf(from), to.size, 0, {stream});
  }
  return CUDA_CALL(cuMemcpyAsync, AddressOf(to), AddressOf(from), to.size, stream);
}

absl::Status Device::Launch(const hal::Clear& clear, uint32_t /*lane*/, CUstream stream) {
  if (clear.to.size == 0) return absl::OkStatus();
  return CUDA_CALL(cuMemsetD8Async, AddressOf(clear.to), clear.byte, clear.to.size, stream);
}

}  // namespace shunter::cuda
