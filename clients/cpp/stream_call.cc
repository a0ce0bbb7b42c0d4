// A call that is ordered on a CUDA stream of the client's:
//
//   copy inputs in ── callback: write the call to the ring ── wait on a word ── copy outputs out
//
// The word is raised when the completion comes. Each stream has one block of the daemon's memory,
// which stream order alone keeps safe from one call to the next.

#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/cuda_driver.h"
#include "clients/cpp/direct_calls.h"

namespace shunter::client::internal {
namespace {

constexpr uint64_t kSmallestGpuBlock = 2 << 20;
// Beyond this many streams, the oldest loses its block.
constexpr size_t kMaxStreams = 64;

}  // namespace

absl::StatusOr<std::string> DirectCalls::DeviceOf(int cuda_device, const Patience& patience) {
  std::unique_lock lock(mutex_);
  if (const auto found = devices_.find(cuda_device); found != devices_.end()) return found->second;
  lock.unlock();
  ASSIGN_OR_RETURN(const std::string uuid, cuda::UuidOf(cuda_device));
  ASSIGN_OR_RETURN(
      const v1::ListDevicesResponse list,
      connection_.channel().Unary(&Stub::AsyncListDevices, v1::ListDevicesRequest(), patience));
  for (const v1::Device& device : list.devices()) {
    if (device.target() != "cuda" || device.uuid() != uuid) continue;
    lock.lock();
    return devices_[cuda_device] = device.name();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the daemon does not have this process's GPU ", cuda_device, ", ", uuid));
}

std::shared_ptr<DirectCalls::StreamState> DirectCalls::StateOf(uint64_t stream) {
  std::shared_ptr<StreamState> dropped;
  const std::lock_guard lock(mutex_);
  if (streams_.size() >= kMaxStreams && !streams_.contains(stream)) {
    dropped = std::move(streams_.extract(streams_.begin()).mapped());
  }
  std::shared_ptr<StreamState>& state = streams_[stream];
  if (!state) state = std::make_shared<StreamState>();
  return state;
}

absl::StatusOr<std::shared_ptr<DirectCalls::Block>> DirectCalls::CreateDeviceBlock(
    const std::string& device, uint64_t size, const Patience& patience) {
  size = std::bit_ceil(std::max(size, kSmallestGpuBlock));
  const std::shared_ptr<Transport> ring = connection_.TransportTo(device);
  ASSIGN_OR_RETURN(const uint64_t handle, connection_.CreateBuffer(device, size, patience));
  auto block = std::make_shared<Block>(connection_, ring, handle, size);
  ASSIGN_OR_RETURN(const Mapped mapped, MapBuffer(connection_, handle, patience));
  block->memory = mapped.memory;
  return block;
}

absl::StatusOr<Submission> DirectCalls::InvokeOn(const std::shared_ptr<Connection>& connection,
                                                 const CudaStream& given,
                                                 const Invocation& invocation,
                                                 std::span<const std::span<std::byte>> outputs,
                                                 const Patience& patience) {
  ASSIGN_OR_RETURN(LocalLink* const link, connection_.RequireLocal());
  ASSIGN_OR_RETURN(const std::string device, DeviceOf(given.device, patience));
  ASSIGN_OR_RETURN(const std::string wanted, DeviceFor(invocation));
  if (!wanted.empty() && wanted != device) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensors are on ", device, ", but the call is for ", Quote(wanted)));
  }
  ASSIGN_OR_RETURN(const auto resolution, Resolve(invocation, device, patience));
  ASSIGN_OR_RETURN(Placement placement,
                   Place(invocation, *resolution, device, outputs, given.device));
  RETURN_IF_ERROR(placement.BindStates(connection, invocation, *resolution, device, patience));
  // A refusal would come too late to try again, so any module that suits the outputs will do.
  if (placement.queue == 0) placement.module = &resolution->same_lengths;
  ASSIGN_OR_RETURN(const std::shared_ptr<Transport> ring, link->RingTo(device, patience));
  ASSIGN_OR_RETURN(const auto stream, cuda::Stream::Enter(given));
  ASSIGN_OR_RETURN(const uint64_t id, stream->Id());

  const std::shared_ptr<StreamState> state = StateOf(id);
  const std::lock_guard lock(state->mutex);
  if (!state->block || state->block->ring != ring || state->block->size < placement.block_size) {
    ASSIGN_OR_RETURN(state->block, CreateDeviceBlock(device, placement.block_size, patience));
  }
  std::byte* const staged = state->block->memory.get();
  for (const auto& [from, offset] : placement.copies_in) {
    RETURN_IF_ERROR(stream->Copy(staged + offset, from.data(), from.size()));
  }

  // Members go in reverse, so the connection outlasts the rest.
  struct Deferred {
    std::shared_ptr<Connection> connection;
    std::shared_ptr<Block> block;
    decltype(Placement::used) used;
    std::string record;
    std::shared_ptr<void> deferral;
  };
  std::vector<uint64_t> uses = {Deferrals::kModules};
  for (const auto& resource : placement.used) uses.push_back(resource->handle);
  const auto outcome = std::make_shared<Outcome>();
  const auto deferred = std::make_shared<Deferred>(
      connection, state->block, placement.used, placement.Encode(invocation, state->block->handle),
      connection_.deferrals().Add(uses));
  RETURN_IF_ERROR(stream->Then([deferred, outcome](const absl::Status& reached) {
    if (reached.ok()) return deferred->block->ring->Submit(outcome, deferred->record);
    deferred->block->ring->Refuse(*outcome, reached);
  }));
  ASSIGN_OR_RETURN(const std::function<void()> let_go, stream->Hold());
  // The caller may drop everything but the outputs. Closing then would leave those unwritten.
  const auto broken = placement.queue != 0 ? Access::Of(*invocation.sequence)->broken() : nullptr;
  ring->Then(*outcome,
             [this, let_go, outcome, broken, used = ring.get(), kept = connection]() mutable {
               if (!outcome->status.ok()) ForgetResolutions();
               if (!outcome->status.ok() && broken && used->ended()) *broken = true;
               let_go();
               cuda::DropElsewhere(std::move(kept));
             });
  for (const auto& [to, offset] : placement.copies_out) {
    RETURN_IF_ERROR(stream->Copy(to.data(), staged + offset, to.size()));
  }
  return Access::Make<Submission>(connection, ring, outcome);
}

}  // namespace shunter::client::internal
