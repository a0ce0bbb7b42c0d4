#include "server/control/invocation.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backends/hal/memory.h"
#include "base/status.h"
#include "proto/ipc/submission.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

// More than a trivial call takes even when it has to wake two more threads. Otherwise a module that
// once missed this limit would never be found quick again.
constexpr Duration kPatience = std::chrono::microseconds(300);

constexpr uint64_t kLargestQuickCopy = 1 << 20;

void Bind(const module::TensorLayout& tensor, uint64_t buffer, uint64_t offset,
          v1::Binding& binding) {
  binding.set_name(tensor.name.data(), tensor.name.size());
  binding.set_buffer(buffer);
  binding.set_offset(offset);
}

}  // namespace

std::optional<absl::Status> Invocation::Start() {
  const absl::StatusOr<uint64_t> size = Plan();
  if (!size.ok()) return size.status();
  const auto send = [this, &size] {
    link_.staging->Acquire(*size, [self = shared_from_this(), size = *size](const auto& block) {
      self->RunCopy(size, [self, held = block]() mutable {
        const absl::Status sent =
            held.ok() ? self->Send(*std::exchange(held, nullptr)) : held.status();
        if (!sent.ok()) self->Finish(sent);
      });
    });
  };
  if (module_->quick) {
    link_.worker->Watch(send, finished_, kPatience);
  } else {
    send();
  }
  return finished_ ? std::optional(outcome_) : std::nullopt;
}

void Invocation::RunCopy(uint64_t bytes, std::function<void()> copy) {
  if (bytes <= kLargestQuickCopy) return copy();
  services_.copiers.Post(std::move(copy));
}

absl::Status Invocation::Resolve() {
  RETURN_IF_ERROR(Match().status());
  ReadOutputs(nullptr);
  return absl::OkStatus();
}

absl::StatusOr<const module::EntryPoint*> Invocation::Match() {
  if (ipc::kHasOwnUnknownField(request_) ||
      std::any_of(request_.inputs().begin(), request_.inputs().end(), ipc::kHasOwnUnknownField)) {
    return absl::UnimplementedError("the request has a field that this daemon does not know");
  }
  ASSIGN_OR_RETURN(module_, services_.catalog.Find(request_.module()));
  ASSIGN_OR_RETURN(const module::EntryPoint* entry_point,
                   module_->file().FindEntryPoint(request_.entry_point()));
  absl::InlinedVector<module::GivenTensor, 8> given;
  for (const v1::Tensor& input : request_.inputs()) {
    given.push_back({input.name(), static_cast<DataType>(input.type()),
                     std::span(input.shape().data(), input.shape().size())});
  }
  ASSIGN_OR_RETURN(layout_, entry_point->Resolve(given));
  ASSIGN_OR_RETURN(const Device* device,
                   services_.supervisor.Choose(request_.device(), module_->file()));
  ASSIGN_OR_RETURN(link_, device->link());
  return entry_point;
}

absl::StatusOr<uint64_t> Invocation::Plan() {
  ASSIGN_OR_RETURN(const module::EntryPoint* entry_point, Match());

  uint64_t end = 0;
  const auto place = [&](const module::TensorLayout& tensor) {
    offsets_.push_back((end + hal::kAlignment - 1) / hal::kAlignment * hal::kAlignment);
    end = offsets_.back() + tensor.size;
  };
  for (size_t i = 0; i < layout_.inputs.size(); ++i) {
    const module::TensorLayout& input = layout_.inputs[i];
    const size_t size = request_.inputs(static_cast<int>(layout_.given[i])).data().size();
    if (size != input.size) {
      return absl::InvalidArgumentError(
          absl::StrCat(entry_point->label(), ": input ", Quote(input.name), " has ", size,
                       " bytes of data, but ", FormatTensorType(input.type, input.shape), " takes ",
                       input.size));
    }
    place(input);
  }
  const uint64_t inputs_end = end;
  std::ranges::for_each(layout_.outputs, place);
  if (end - inputs_end > kMaxInvokeOutputBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        entry_point->label(), ": the outputs take ", FormatBytes(end - inputs_end),
        "; Invoke returns at most ", FormatBytes(kMaxInvokeOutputBytes), ", so use buffers"));
  }
  return end;
}

absl::Status Invocation::Send(const Staging::Lease& block) {
  internal::Request request;
  request.set_id(link_.worker->NewId());
  request.mutable_submit()->set_module(module_->key());
  v1::Call& call = *request.mutable_submit()->mutable_submission()->mutable_call();
  call.set_entry_point(request_.entry_point());
  const uint64_t* offset = offsets_.data();
  for (size_t i = 0; i < layout_.inputs.size(); ++i, ++offset) {
    const v1::Tensor& input = request_.inputs(static_cast<int>(layout_.given[i]));
    input.data().copy(reinterpret_cast<char*>(block->data() + *offset), input.data().size());
    v1::Binding& binding = *call.add_inputs();
    Bind(layout_.inputs[i], block->handle, *offset, binding);
    binding.set_type(input.type());
    *binding.mutable_shape() = input.shape();
  }
  for (const module::TensorLayout& output : layout_.outputs) {
    Bind(output, block->handle, *offset++, *call.add_outputs());
  }
  RETURN_IF_ERROR(module_->PlaceOn(link_.worker));

  const std::lock_guard lock(mutex_);
  if (cancelled_) return absl::CancelledError("the call was cancelled");
  sent_as_ = request.id();
  return link_.worker->Call(
      request, [self = shared_from_this(), held = block](const absl::Status& status) mutable {
        const uint64_t size = held->size();
        self->RunCopy(size, [self, status, lease = std::move(held)]() mutable {
          if (status.ok()) self->ReadOutputs(lease.get());
          // Returned before the client hears, so that its next call gets the same block.
          lease.reset();
          self->Finish(status);
        });
      });
}

void Invocation::ReadOutputs(const Staging::Block* block) {
  size_t index = layout_.inputs.size();
  for (const module::TensorLayout& output : layout_.outputs) {
    v1::Tensor& tensor = *response_.add_outputs();
    tensor.set_name(output.name.data(), output.name.size());
    tensor.set_type(static_cast<v1::DataType>(output.type));
    tensor.mutable_shape()->Add(output.shape.begin(), output.shape.end());
    if (block != nullptr) tensor.set_data(block->data() + offsets_[index++], output.size);
  }
  response_.set_device(link_.worker->device());
}

void Invocation::Finish(const absl::Status& status) {
  const Duration taken = Clock::now() - started_;
  module_->quick = taken < kPatience;
  if (status.ok()) services_.metrics.TimeInvoke(link_.worker->device(), taken);
  std::unique_lock lock(mutex_);
  outcome_ = status;
  finished_ = true;
  const Done done = std::move(done_);
  lock.unlock();
  if (done) done(status);
}

void Invocation::Then(Done done) {
  std::unique_lock lock(mutex_);
  if (!finished_) {
    done_ = std::move(done);
    return;
  }
  lock.unlock();
  done(outcome_);
}

void Invocation::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  if (sent_as_ != 0 && !finished_) link_.worker->Cancel(sent_as_);
}

}  // namespace shunter::control
