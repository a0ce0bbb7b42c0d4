#include "backends/cuda/device.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/cuda/executable.h"
#include "backends/cuda/flow.h"
#include "backends/cuda/library_call.h"
#include "backends/cuda/log.h"
#include "backends/cuda/shared_memory.h"
#include "backends/cuda/translate.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

bool OnHost(const hal::Span& span) { return static_cast<const Memory*>(span.memory)->on_host(); }

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const hal::DeviceOptions& options,
                                                     Settings settings) {
  if (!options.urgent_lanes) settings.urgent_lanes = 0;
  ASSIGN_OR_RETURN(
      std::unique_ptr<Context> context,
      Context::Open(options.index, options.urgent_lanes ? options.reserved_percent : 0));
  auto device = std::make_unique<Device>(std::move(context), settings, options);
  RETURN_IF_ERROR(device->Start(options));
  return device;
}

Device::Device(std::unique_ptr<Context> context, Settings settings,
               const hal::DeviceOptions& options)
    : context_(std::move(context)),
      settings_(settings),
      plain_replay_(options.plain_replay),
      budget_(options.memory_budget),
      kernel_loader_(*context_),
      scratch_({.lanes = settings_.copy_lane(),
                .device_bytes = context_->card().memory_bytes,
                .most_own_bytes = settings_.most_lane_scratch,
                .rest = settings_.scratch_rest},
               budget_,
               [this](uint32_t slot, uint64_t size) { return arenas_[slot]->Reserve(size); }),
      lanes_(*context_, settings_,
             [this](const auto& operation, const Manner& manner, CUstream stream) {
               return std::visit([&](const auto& work) { return Launch(work, manner, stream); },
                                 operation);
             }) {
  const Card& card = context_->card();
  info_ = {
      .target = "cuda",
      .description = card.name,
      .uuid = card.uuid,
      .architecture = absl::StrCat("sm_", card.architecture),
      .memory_bytes = card.memory_bytes,
      .numa_node = card.numa_node,
      .capabilities = {.compute_lanes = settings_.copy_lane(),
                       .chains_work = true,
                       .convolution = true,
                       .attention = true,
                       .runs_flows = !plain_replay_,
                       .urgent_lanes = settings_.urgent_lanes,
                       .reserves = context_->reserves()},
  };
}

Device::~Device() {
  context_->Bind();
  if (yield_point_) yield_point_->Hold(false);
  lanes_.Drain();
}

absl::Status Device::Start(const hal::DeviceOptions& options) {
  RETURN_IF_ERROR(lanes_.Open());
  ASSIGN_OR_RETURN(allocator_, Allocator::Create(*context_));
  ASSIGN_OR_RETURN(byte_mover_, ByteMover::Create(context_->card()));
  toolbox_ = std::make_unique<Toolbox>(context_->card(), options.cache_directory);
  tuner_ = std::make_unique<Tuner>(*context_, *allocator_, options.cache_directory);
  arenas_.resize(settings_.copy_lane() + 1);
  for (std::unique_ptr<Arena>& arena : arenas_) {
    ASSIGN_OR_RETURN(arena, Arena::Create(*context_, budget_));
  }
  ASSIGN_OR_RETURN(recorder_.ordinary.record, context_->CreateOrdinaryStream());
  ASSIGN_OR_RETURN(recorder_.ordinary.patch, context_->CreateOrdinaryStream());
  if (settings_.urgent_lanes > 0) RETURN_IF_ERROR(StartUrgentLanes());
  if (onnx::Runtime::HasCudaProvider()) {
    info_.capabilities.onnx = true;
    info_.capabilities.model_lanes = settings_.model_lanes;
    model_lanes_ = std::make_unique<ModelLanes>(*context_, settings_.copy_lane() + 1,
                                                settings_.model_lanes, options.wake);
  }
  return absl::OkStatus();
}

absl::Status Device::StartUrgentLanes() {
  ASSIGN_OR_RETURN(recorder_.urgent.record, CreateStream(Priority::kHigh));
  ASSIGN_OR_RETURN(recorder_.urgent.patch, CreateStream(Priority::kHigh));
  if (settings_.yield_spacing == Duration::zero()) return absl::OkStatus();
  absl::StatusOr<std::unique_ptr<YieldPoint>> point = YieldPoint::Create(*context_);
  if (point.ok()) {
    yield_point_ = *std::move(point);
  } else {
    LogWarning("running without yield points: " + point.status().ToString());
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
  return Guarded([&] { return allocator_->AllocateZeroed(size, budget_); });
}

absl::StatusOr<hal::SharedMemory> Device::AllocateShared(uint64_t size) {
  return Guarded(
      [&] { return cuda::AllocateShared(*context_, budget_, allocator_->stream(), size); });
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
  return Guarded([&] { return allocator_->AllocateCopy(bytes, budget_); });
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
  absl::StatusOr<hal::Scratch::Claim> claim = scratch_.Reserve(program.scratch_size);
  RETURN_IF_ERROR(WithContext(claim.status(), "scratch"));
  auto executable = std::make_unique<PlanExecutable>(*context_, recorder_, std::move(program),
                                                     *std::move(claim), !plain_replay_);
  const bool tiny = plan.commands.size() <= settings_.most_direct_steps &&
                    std::ranges::none_of(plan.commands, IsLibraryCall);
  if (!tiny && !plain_replay_) executable->KeepGraphs(settings_.most_graphs);
  if (yield_point_) executable->AllowYielding(*yield_point_, settings_.yield_spacing);
  return executable;
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::PrepareFlow(const hal::Flow& flow) {
  if (!info_.capabilities.runs_flows) return hal::Device::PrepareFlow(flow);
  return Guarded([&] { return MakeFlow(flow); });
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::MakeFlow(const hal::Flow& flow) {
  std::unique_lock lock(flow_mutex_);
  if (!flow_kernels_) {
    ASSIGN_OR_RETURN(flow_kernels_, FlowKernels::Load(context_->card()));
  }
  lock.unlock();
  return FlowExecutable::Create(
      flow, {*context_, *flow_kernels_, *byte_mover_, recorder_, scratch_, arenas_}, *allocator_);
}

void Device::Trim() {
  context_->Bind();
  scratch_.Trim();
  allocator_->Trim();
}

hal::Ticket Device::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                          std::span<const hal::Operation> operations) {
  if (lane > settings_.copy_lane()) return model_lanes_->Issue(lane, operations, timing_);
  uint64_t scratch_size = 0;
  bool must_share = false;
  for (const hal::Operation& operation : operations) {
    const auto* run = std::get_if<hal::Run>(&operation);
    if (run == nullptr || lane == settings_.copy_lane()) continue;
    auto& executable = static_cast<Executable&>(*run->executable);
    scratch_size = std::max(scratch_size, executable.scratch_size());
    must_share |= !executable.SuitsOwnSlot(lane);
  }
  hal::ScratchTurns::Turn turn = {.slot = hal::Scratch::SlotOf(lane)};
  if (scratch_size > 0) {
    turn = turns_.Take(lanes_.next(lane), scratch_size, waits, must_share);
    waits = turn.waits;
  }
  const bool yields = expected_ > Duration::zero() && lane < settings_.compute_lanes;
  // Before the launch, so that no more starts meanwhile.
  holding_.Issued(lanes_.next(lane), waits, yields);
  UpdateHold();
  return lanes_.Issue(lane, waits, operations,
                      {turn.slot, holding_.IsUrgent(lane), yields ? expected_ : Duration()},
                      timing_);
}

void Device::UpdateHold() {
  if (yield_point_ && holding_.active()) yield_point_->Hold(holding_.Decide(Clock::now()));
}

void Device::Poll(std::vector<hal::Completion>& completions) {
  const size_t before = completions.size();
  lanes_.Poll(completions);
  turns_.Retire(std::span(completions).subspan(before));
  for (const auto& ended : std::span(completions).subspan(before)) holding_.Ended(ended.ticket);
  UpdateHold();
  if (model_lanes_) model_lanes_->Poll(completions);
}

absl::Status Device::Launch(const hal::Run& run, const Manner& manner, CUstream stream) {
  if (manner.slot >= arenas_.size()) return absl::InternalError("the copy lane was given a run");
  return static_cast<Executable&>(*run.executable)
      .Launch(run.bindings, manner, arenas_[manner.slot]->address(), stream);
}

absl::Status Device::Launch(const hal::Transfer& transfer, const Manner& /*manner*/,
                            CUstream stream) {
  const auto& [from, to] = transfer;
  if (to.size == 0) return absl::OkStatus();
  if (OnHost(from) && OnHost(to)) {
    return byte_mover_->Move(AddressOf(to), AddressOf(from), to.size, 0, {stream});
  }
  return CUDA_CALL(cuMemcpyAsync, AddressOf(to), AddressOf(from), to.size, stream);
}

absl::Status Device::Launch(const hal::Clear& clear, const Manner& /*manner*/, CUstream stream) {
  if (clear.to.size == 0) return absl::OkStatus();
  return CUDA_CALL(cuMemsetD8Async, AddressOf(clear.to), clear.byte, clear.to.size, stream);
}

}  // namespace shunter::cuda
