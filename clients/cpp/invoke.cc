// A call on tensors in host memory that the client binds itself. A local client's go through a
// shared block. A remote one makes such calls only for a sequence, through a buffer.

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/direct_calls.h"
#include "clients/cpp/patience.h"

namespace shunter::client::internal {
namespace {

// For a call whose module is replaced again and again as it begins.
constexpr int kMostAttempts = 8;

// gRPC's Invoke may do better: it can choose another device, and needs no shapes for the outputs.
bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
         absl::IsOutOfRange(status);
}

// A worker remembers calls by their bytes, so timeouts that are nearly the same are made equal.
uint64_t DeadlineFor(const Patience& patience) {
  if (!patience.timeout) return 0;
  const uint64_t exact = ToMicroseconds(*patience.timeout);
  const uint64_t step = std::max<uint64_t>(std::bit_floor(exact) / 16, 1);
  return (exact + step - 1) / step * step;
}

absl::StatusOr<std::vector<Tensor>> MakeOutputs(const Resolved& resolved) {
  std::vector<Tensor> outputs = resolved.outputs;
  uint64_t total = 0;
  for (Tensor& output : outputs) {
    if (BytesOf(output.type, {}) == 0) {
      return absl::UnimplementedError(Quote(output.name) + " has a type from a later release");
    }
    const uint64_t size = BytesOf(output.type, output.shape);
    total += size;
    if (total >= kMaxMessageBytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("one call returns at most ", FormatBytes(kMaxMessageBytes),
                       "; put the outputs in buffers and use a queue"));
    }
    output.data.resize(size);
  }
  return outputs;
}

}  // namespace

absl::StatusOr<std::vector<Tensor>> DirectCalls::Invoke(
    const std::shared_ptr<Connection>& connection, const Invocation& invocation,
    const Patience& patience) {
  const Time start = patience.timeout ? Clock::now() : Time();
  const auto rest = [&] {
    Patience left = patience;
    if (left.timeout) left.timeout = Bounded(*left.timeout) - (Clock::now() - start);
    return left;
  };
  for (int attempt = 1;; ++attempt) {
    std::shared_ptr<const Resolved> resolved;
    auto outputs = attempt == 1 ? InvokeDirectly(connection, invocation, patience, resolved)
                                : InvokeDirectly(connection, invocation, rest(), resolved);
    if (!outputs) {
      // The module that has been found needs no state, but another of that name might.
      const bool pinned = invocation.sequence && resolved;
      outputs = InvokeByRpc(invocation, pinned ? resolved->same_module : invocation.module, rest());
      if (!pinned) return *std::move(outputs);
    }
    // A pin that no longer holds gives NOT_FOUND, and nothing that has run does.
    if (!resolved || !absl::IsNotFound(outputs->status()) || attempt == kMostAttempts) {
      return *std::move(outputs);
    }
    ForgetResolutions();
  }
}

absl::StatusOr<std::vector<Tensor>> DirectCalls::InvokeByRpc(const Invocation& invocation,
                                                             const std::string& module,
                                                             const Patience& patience) {
  ASSIGN_OR_RETURN(v1::InvokeRequest request, Describe(invocation));
  request.set_module(module);
  for (int index = 0; index < request.inputs_size(); ++index) {
    const std::span<const std::byte> data = invocation.inputs[index].data;
    request.mutable_inputs(index)->mutable_data()->assign(
        reinterpret_cast<const char*>(data.data()), data.size());
  }
  ASSIGN_OR_RETURN(v1::InvokeResponse response,
                   connection_.channel().Unary(&Stub::AsyncInvoke, request, patience));
  std::vector<Tensor> outputs = TakeOutputs(response);
  CheckResolution(invocation, outputs);
  return outputs;
}

std::optional<absl::StatusOr<std::vector<Tensor>>> DirectCalls::InvokeDirectly(
    const std::shared_ptr<Connection>& connection, const Invocation& invocation,
    const Patience& patience, std::shared_ptr<const Resolved>& found) {
  // gRPC's Invoke knows nothing of attachments, nor of a sequence's buffers.
  bool ours = !invocation.attachments.empty();
  const auto decline = [&](const absl::Status& cause) {
    // The cause may lie in what is remembered, and must not outlast that.
    if (ours) ForgetResolutions();
    return ours || GaveUp(cause) ? std::optional<absl::StatusOr<std::vector<Tensor>>>(cause)
                                 : std::nullopt;
  };
  const absl::StatusOr<LocalLink*> link = connection_.RequireLocal();
  const absl::Status health = link.ok() ? (*link)->socket().health() : link.status();
  if (!health.ok() && !invocation.sequence) return ours ? decline(health) : std::nullopt;
  ASSIGN_OR_RETURN(const std::string wanted, DeviceFor(invocation));
  const auto recalled = Recall(invocation, wanted, /*may_be_unsized=*/!ours, patience);
  if (!recalled.ok() && invocation.sequence) return recalled.status();
  if (!recalled.ok()) return decline(recalled.status());
  found = *recalled;
  const Resolved& resolved = *found;
  if (invocation.sequence && !resolved.states.empty()) ours = true;
  if (!resolved.unsized.ok() || (!health.ok() && !ours)) return std::nullopt;

  absl::StatusOr<std::vector<Tensor>> outputs = MakeOutputs(resolved);
  if (!outputs.ok()) return decline(outputs.status());
  absl::InlinedVector<std::span<std::byte>, 4> spans;
  for (Tensor& output : *outputs) spans.push_back(std::as_writable_bytes(std::span(output.data)));

  Replicas::Choice choice;
  if (wanted.empty() && health.ok()) {
    const auto has_data = [&](const std::string& device) {
      return std::ranges::any_of(invocation.inputs, [&](const TensorView& input) {
        const std::shared_ptr<Resource> buffer = FindMapped(input.data);
        return buffer && buffer->device == device;
      });
    };
    // Two first calls of one sequence must agree, so they keep to the device that was resolved.
    const absl::Status chosen =
        ours ? absl::OkStatus()
             : replicas_.Choose((*link)->socket(), invocation.module, has_data, patience, choice);
    if (!chosen.ok()) return decline(chosen);
  }
  const std::string& device = choice.claim ? choice.device : resolved.device;
  absl::StatusOr<Placement> placement = Place(invocation, resolved, device, spans, -1);
  if (!placement.ok()) return decline(placement.status());
  const absl::Status bound =
      placement->BindStates(connection, invocation, resolved, device, patience);
  if (!bound.ok()) return decline(bound);

  // It must not overtake the sequence's calls that a CUDA stream has yet to reach.
  if (placement->queue != 0) {
    RETURN_IF_ERROR(connection_.deferrals().Wait(placement->queue, patience));
  }
  placement->deadline_microseconds = DeadlineFor(patience);
  absl::Status status;
  if (link.ok()) {
    auto block = TakeBlock(device, placement->block_size, patience);
    if (!block.ok()) return decline(block.status());
    status = RunInBlock(invocation, *placement, *std::move(block), patience);
  } else {
    status = RunInBuffer(connection, invocation, *placement, patience);
  }
  choice.claim.reset();
  if (status.ok()) {
    RETURN_IF_ERROR(resolved.Cut(*outputs));
    return outputs;
  }
  if (placement->queue != 0 && (placement->bystander || absl::IsUnavailable(status))) {
    *Access::Of(*invocation.sequence)->broken() = true;
  }
  // The daemon's Invoke waits for the next worker.
  if (placement->bystander && resolved.repeatable && !ours) return std::nullopt;
  const bool moved_on = absl::IsNotFound(status);
  if (moved_on && placement->queue != 0) Access::Of(*invocation.sequence)->Retract();
  if (!moved_on && !IsRefusal(status)) return status;
  ForgetResolutions();
  // It may have failed part of the way through, after a plug-in that must not run twice.
  if (ours || (!moved_on && !resolved.repeatable)) return status;
  // For CheckResolution to compare with.
  Resolve(invocation, invocation.device, patience).IgnoreError();
  return std::nullopt;
}

absl::Status DirectCalls::RunInBlock(const Invocation& invocation, Placement& placement,
                                     std::unique_ptr<Block> block, const Patience& patience) {
  std::byte* const staged = block->memory.get();
  placement.CopyIn(staged);
  const auto outcome = std::make_shared<Outcome>();
  block->ring->Submit(outcome, placement.Encode(invocation, block->handle));
  const absl::Status status = block->ring->WaitOrCancel(*outcome, patience);
  if (status.ok()) placement.CopyOut(staged);
  placement.bystander = !status.ok() && outcome->done && block->ring->Excuses(*outcome);
  if (outcome->done) ReturnBlock(std::move(block));
  return status;
}

absl::Status DirectCalls::RunInBuffer(const std::shared_ptr<Connection>& connection,
                                      const Invocation& invocation, Placement& placement,
                                      const Patience& patience) {
  if (!invocation.sequence || placement.queue == 0) return connection->RequireLocal().status();
  States& states = *Access::Of(*invocation.sequence);
  ASSIGN_OR_RETURN(const Buffer buffer,
                   states.TakeBuffer(connection, placement.block_size, patience));
  std::vector<std::byte> staged(placement.block_size);
  const uint64_t inputs_end =
      placement.copies_out.empty() ? staged.size() : placement.copies_out.front().offset;
  const std::span outputs = std::span(staged).subspan(inputs_end);
  placement.CopyIn(staged.data());
  RETURN_IF_ERROR(buffer.Write(std::span(staged).first(inputs_end), 0, patience));

  const std::shared_ptr<Transport> stream = connection->TransportTo(buffer.device());
  const uint64_t handle = Access::Of(buffer)->handle;
  // What the call leaves unwritten must not show an earlier call's bytes.
  ipc::Step clear = {.header = {.queue = placement.queue}};
  stream->Submit(std::make_shared<Outcome>(),
                 EncodeFill(clear, handle, inputs_end, outputs.size(), 0));
  const auto outcome = std::make_shared<Outcome>();
  stream->Submit(outcome, placement.Encode(invocation, handle));
  RETURN_IF_ERROR(stream->WaitOrCancel(*outcome, patience));
  RETURN_IF_ERROR(buffer.Read(outputs, inputs_end, patience));
  placement.CopyOut(staged.data());
  states.ReturnBuffer(buffer);
  return absl::OkStatus();
}

}  // namespace shunter::client::internal
