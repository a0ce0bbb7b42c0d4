#include "server/control/invocation.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backends/hal/memory.h"
#include "base/status.h"
#include "base/string_tensor.h"
#include "proto/ipc/module_reference.h"
#include "proto/ipc/submission.h"
#include "server/control/limits.h"
#include "server/control/output_length.h"
#include "server/control/placement.h"
#include "server/control/sequences.h"

namespace shunter::control {
namespace {

// More than a trivial call takes even when it has to wake two more threads. Otherwise a module that
// once missed this limit would never be found quick again.
constexpr Duration kPatience = std::chrono::microseconds(300);

constexpr uint64_t kLargestQuickCopy = 1 << 20;

// To its own place if it has one.
void Bind(const module::TensorLayout& tensor, const Place* own, uint64_t block, uint64_t offset,
          v1::Binding& binding) {
  binding.set_name(tensor.name.data(), tensor.name.size());
  binding.set_buffer(own != nullptr ? own->buffer->handle() : block);
  binding.set_offset(own != nullptr ? own->offset : offset);
}

}  // namespace

Invocation::Invocation(Services services, const v1::InvokeRequest& request,
                       v1::InvokeResponse& response, uint32_t tenant, Time deadline)
    : services_(services),
      call_{.entry_point = request.entry_point(),
            .device = request.device(),
            .priority = request.priority(),
            .tenant = tenant,
            .deadline = deadline},
      response_(response) {
  refusal_ = services.admission.GrantPriority(tenant, request.priority()).status();
  if (ipc::kHasOwnUnknownField(request) || ipc::kHasOwnUnknownField(request.sequence()) ||
      std::any_of(request.inputs().begin(), request.inputs().end(), ipc::kHasOwnUnknownField)) {
    refusal_ = absl::UnimplementedError("the request has a field that this daemon does not know");
  }
  call_.inputs.reserve(request.inputs_size());
  for (const v1::Tensor& input : request.inputs()) {
    call_.inputs.push_back({input.name(), static_cast<DataType>(input.type()),
                            Shape(input.shape().begin(), input.shape().end()), input.data()});
  }
  if (request.has_sequence()) {
    const v1::Sequence& sequence = request.sequence();
    call_.sequence = {.id = sequence.id(),
                      .start = sequence.start(),
                      .end = sequence.end(),
                      .name = std::string(ipc::WithoutPin(request.module()))};
  }
  auto module = services.catalog.Find(request.module());
  refusal_.Update(module.status());
  if (module.ok()) module_ = *std::move(module);
}

std::optional<absl::Status> Invocation::Start() {
  if (!call_.admitted) {
    ASSIGN_OR_RETURN(ticket_, services_.admission.Enter());
  }
  RETURN_IF_ERROR(Plan());
  if (!call_.sequence || call_.sequence->start || !call_.device.empty()) {
    RETURN_IF_ERROR(ChooseDevice());
    RETURN_IF_ERROR(device_->CheckAdmits(*module_));
    absl::StatusOr<Link> link = device_->link();
    if (!link.ok() && call_.sequence) return link.status();
    if (!link.ok()) {
      AwaitWorker();
      return std::nullopt;
    }
    link_ = *std::move(link);
  }
  ASSIGN_OR_RETURN(const bool now, TakeState());
  if (!now) return std::nullopt;
  if (module_->quick) {
    link_.worker->Watch([this] { Begin(); }, finished_, kPatience);
  } else {
    Begin();
  }
  return finished_ ? std::optional(outcome_) : std::nullopt;
}

absl::StatusOr<bool> Invocation::TakeState() {
  if (!call_.sequence) {
    if (!states_.empty()) state_ = std::make_shared<State>(link_, call_.tenant);
    return true;
  }
  const auto later = [self = shared_from_this()](std::shared_ptr<State> state) {
    self->link_ = state->link();
    self->state_ = std::move(state);
    // A line of calls that each fail at once would otherwise overflow the stack.
    self->services_.copiers.Post([self] { self->Begin(); });
  };
  ASSIGN_OR_RETURN(std::shared_ptr<State> state,
                   services_.sequences.Join(*module_, *call_.sequence, link_, later));
  if (!state) return false;
  link_ = state->link();
  state_ = std::move(state);
  return true;
}

void Invocation::Begin() {
  if (!state_) return Stage();
  if (const absl::Status damage = state_->damage(); !damage.ok() && call_.sequence) {
    return Finish(absl::FailedPreconditionError(absl::StrCat(
        LabelOf(*call_.sequence), " has lost its state; start it again: ", damage.message())));
  }
  state_->Provide(states_, [self = shared_from_this()](const absl::Status& status) {
    status.ok() ? self->Stage() : self->Finish(status);
  });
}

void Invocation::Stage() {
  link_.staging->Acquire(block_bytes_, [self = shared_from_this()](const auto& block) {
    self->RunCopy(self->block_bytes_, [self, held = block]() mutable {
      const absl::Status sent =
          held.ok() ? self->Send(*std::exchange(held, nullptr)) : held.status();
      if (!sent.ok()) self->Finish(sent);
    });
  });
}

void Invocation::RunCopy(uint64_t bytes, std::function<void()> copy) {
  if (bytes <= kLargestQuickCopy) return copy();
  services_.copiers.Post(std::move(copy));
}

absl::Status Invocation::Resolve() {
  RETURN_IF_ERROR(Match());
  RETURN_IF_ERROR(ChooseDevice());
  const auto unsized = [](const module::TensorLayout& tensor) {
    return tensor.open || tensor.type == DataType::kString;
  };
  for (const auto* tensors : {&layout_.inputs, &layout_.outputs}) {
    const auto found = std::ranges::find_if(*tensors, unsized);
    if (found == tensors->end()) continue;
    return absl::FailedPreconditionError(absl::StrCat(entry_point_->label(), ": the size of ",
                                                      Quote(found->name),
                                                      " is not known before a call"));
  }
  response_.set_device(device_->name());
  response_.set_repeatable(IsRepeatable());
  return ReadOutputs(nullptr);
}

absl::Status Invocation::Match() {
  RETURN_IF_ERROR(refusal_);
  ASSIGN_OR_RETURN(entry_point_, module_->file().FindEntryPoint(call_.entry_point));
  absl::InlinedVector<module::GivenTensor, 8> given;
  for (const Input& input : call_.inputs) given.push_back({input.name, input.type, input.shape});
  ASSIGN_OR_RETURN(layout_, entry_point_->Resolve(given));
  for (const std::string_view name : call_.outputs) {
    const uint32_t index = FindOutput(name);
    if (index == layout_.outputs.size() || DeclarationOf(index).state()) {
      return absl::InvalidArgumentError(entry_point_->label() + " has no output " + Quote(name));
    }
    wanted_.push_back(index);
  }
  for (uint32_t index = 0; index < layout_.outputs.size(); ++index) {
    if (DeclarationOf(index).state()) {
      states_.push_back(&layout_.outputs[index]);
    } else if (call_.outputs.empty()) {
      wanted_.push_back(index);
    }
    if (!entry_point_->onnx() || std::ranges::count(wanted_, index) > 0) bound_.push_back(index);
  }
  if (!module_->has_state()) call_.sequence.reset();
  if (call_.sequence) call_.sequence->tenant = call_.tenant;
  return absl::OkStatus();
}

const v1::Parameter& Invocation::DeclarationOf(uint32_t output) const {
  return entry_point_->manifest().outputs(static_cast<int>(output));
}

uint32_t Invocation::FindOutput(std::string_view name) const {
  return std::ranges::find(layout_.outputs, name, &module::TensorLayout::name) -
         layout_.outputs.begin();
}

absl::Status Invocation::ChooseDevice() {
  ASSIGN_OR_RETURN(device_, call_.device.empty() ? PlaceCall(services_.supervisor, *module_, claim_)
                                                 : services_.supervisor.Find(call_.device));
  return absl::OkStatus();
}

absl::Status Invocation::Plan() {
  RETURN_IF_ERROR(Match());
  uint64_t end = 0;
  const auto place = [&](uint64_t size) {
    offsets_.push_back((end + hal::kAlignment - 1) / hal::kAlignment * hal::kAlignment);
    end = offsets_.back() + size;
  };
  for (size_t i = 0; i < layout_.inputs.size(); ++i) {
    const Input& input = call_.inputs[layout_.given[i]];
    RETURN_IF_ERROR(CheckData(layout_.inputs[i], input));
    place(input.data.size());
  }
  const uint64_t inputs_end = end;
  for (uint32_t index = 0; index < layout_.outputs.size(); ++index) {
    const bool staged = std::ranges::binary_search(bound_, index) &&
                        !DeclarationOf(index).state() && PlaceOf(index) == nullptr;
    place(staged ? layout_.outputs[index].size : 0);
  }
  output_bytes_ = end - inputs_end;
  if (output_bytes_ > kMaxInvokeOutputBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        entry_point_->label(), ": the outputs take ", FormatBytes(output_bytes_),
        "; Invoke returns at most ", FormatBytes(kMaxInvokeOutputBytes), ", so use buffers"));
  }
  block_bytes_ = end;
  return absl::OkStatus();
}

absl::Status Invocation::CheckData(const module::TensorLayout& layout, const Input& input) const {
  const auto name = [&] { return entry_point_->label() + ": input " + Quote(input.name); };
  if (input.type == DataType::kString) {
    return WithContext(CheckElements(input.data, CountElements(layout.shape)), name());
  }
  const uint64_t size = input.place.buffer ? input.place.size : input.data.size();
  if (size == layout.size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name(), " has ", size, " bytes of data, but ",
                                                 FormatTensorType(layout.type, layout.shape),
                                                 " takes ", layout.size));
}

const Place* Invocation::PlaceOf(uint32_t output) const {
  const size_t index = std::ranges::find(wanted_, output) - wanted_.begin();
  if (index >= call_.output_places.size()) return nullptr;
  const Place& place = call_.output_places[index];
  const module::TensorLayout& layout = layout_.outputs[output];
  // A length is read here.
  const auto& declared = entry_point_->manifest().outputs();
  if (std::ranges::count(declared, layout.name, &v1::Parameter::length) > 0) return nullptr;
  return place.buffer && !layout.open && layout.size <= place.size ? &place : nullptr;
}

absl::Status Invocation::Send(const Staging::Lease& block) {
  internal::Request request;
  request.set_id(link_.worker->NewId());
  internal::Submit& submit = *request.mutable_submit();
  submit.set_module(module_->key());
  submit.set_tenant(call_.tenant);
  submit.set_priority(
      std::min(call_.priority, services_.admission.tenant(call_.tenant).max_priority));
  if (call_.deadline != kNever) {
    const auto left = std::chrono::ceil<std::chrono::microseconds>(call_.deadline - Clock::now());
    submit.set_deadline_microseconds(std::max<int64_t>(left.count(), 1));
  }
  submit.mutable_invoke()->set_max_returned_bytes(kMaxInvokeOutputBytes - output_bytes_);
  submit.mutable_submission()->set_timeout_microseconds(call_.timeout_microseconds);
  v1::Call& call = *submit.mutable_submission()->mutable_call();
  call.set_entry_point(call_.entry_point.data(), call_.entry_point.size());
  const size_t inputs = layout_.inputs.size();
  for (size_t i = 0; i < inputs; ++i) {
    const Input& input = call_.inputs[layout_.given[i]];
    input.data.copy(reinterpret_cast<char*>(block->data() + offsets_[i]), input.data.size());
    submit.mutable_invoke()->add_input_sizes(input.data.size());
    v1::Binding& binding = *call.add_inputs();
    Bind(layout_.inputs[i], input.place.buffer ? &input.place : nullptr, block->handle, offsets_[i],
         binding);
    binding.set_type(static_cast<v1::DataType>(input.type));
    binding.mutable_shape()->Add(input.shape.begin(), input.shape.end());
  }
  for (const uint32_t index : bound_) {
    const module::TensorLayout& output = layout_.outputs[index];
    const Place* own =
        DeclarationOf(index).state() ? &state_->PlaceOf(output.name) : PlaceOf(index);
    Bind(output, own, output.open ? 0 : block->handle, offsets_[inputs + index],
         *call.add_outputs());
  }
  RETURN_IF_ERROR(module_->PlaceOn(link_.worker));

  const std::lock_guard lock(mutex_);
  if (cancelled_) return absl::CancelledError("the call was cancelled");
  sent_as_ = request.id();
  return link_.worker->Call(
      request,
      [self = shared_from_this(), held = block](const absl::Status& status) mutable {
        if (status.ok()) return self->Conclude(std::move(held));
        held.reset();
        self->Finish(status);
      },
      {},
      [this](internal::Reply& reply, UniqueFd fd) {
        execution_ = std::move(*reply.mutable_execution());
        returned_ = std::move(fd);
      });
}

void Invocation::Conclude(Staging::Lease block) {
  uint64_t bytes = output_bytes_;
  for (const internal::Execution::Output& output : execution_.outputs()) bytes += output.size();
  RunCopy(bytes, [self = shared_from_this(), lease = std::move(block)]() mutable {
    const absl::Status read = self->ReadOutputs(lease.get());
    // Returned before the client hears, so that its next call gets the same block.
    lease.reset();
    self->Finish(read.ok() ? self->ReadReturned() : read);
  });
}

absl::Status Invocation::ReadOutputs(const Staging::Block* block) {
  const auto data = [&](uint32_t output) {
    return block->data() + offsets_[layout_.inputs.size() + output];
  };
  for (const uint32_t index : wanted_) {
    const module::TensorLayout& output = layout_.outputs[index];
    v1::Tensor& tensor = *response_.add_outputs();
    tensor.set_name(output.name.data(), output.name.size());
    tensor.set_type(static_cast<v1::DataType>(output.type));
    tensor.mutable_shape()->Add(output.shape.begin(), output.shape.end());
    if (block == nullptr) continue;
    uint64_t size = output.size;
    if (const std::string& length = DeclarationOf(index).length(); !length.empty()) {
      const uint32_t count = FindOutput(length);
      const absl::StatusOr<int64_t> rows = ReadLength(output, layout_.outputs[count], data(count));
      if (!rows.ok()) return WithContext(rows.status(), entry_point_->label());
      size = *rows == 0 ? 0 : size / output.shape.front() * *rows;
      tensor.set_shape(0, *rows);
    }
    if (PlaceOf(index) == nullptr) tensor.set_data(data(index), size);
  }
  if (block != nullptr) response_.set_device(link_.worker->device());
  return absl::OkStatus();
}

absl::Status Invocation::ReadReturned() {
  const UniqueFd file = std::move(returned_);
  const std::string& small = execution_.data();
  const uint64_t limit = file.valid() ? kMaxInvokeOutputBytes : small.size();
  uint64_t offset = 0;
  for (const internal::Execution::Output& output : execution_.outputs()) {
    // A kernel can write anywhere in its worker.
    const auto place = output.index() < bound_.size()
                           ? std::ranges::find(wanted_, bound_[output.index()])
                           : wanted_.end();
    if (place == wanted_.end() || output.size() > limit - offset) {
      return absl::DataLossError("the worker's reply is corrupt");
    }
    v1::Tensor& tensor = *response_.mutable_outputs(static_cast<int>(place - wanted_.begin()));
    *tensor.mutable_shape() = output.shape();
    std::string& data = *tensor.mutable_data();
    if (file.valid()) {
      data.resize(output.size());
      RETURN_IF_ERROR(ReadAt(file.get(), offset, std::as_writable_bytes(std::span(data))));
    } else {
      data = small.substr(offset, output.size());
    }
    offset += output.size();
  }
  return absl::OkStatus();
}

void Invocation::Finish(const absl::Status& status) {
  if (!status.ok() && DeservesRetry()) return Retry();
  const Duration taken = Clock::now() - started_;
  // Before the client hears, so that its next call finds the device free.
  claim_.reset();
  if (state_) ReleaseState(status);
  module_->quick = taken < kPatience;
  if (status.ok()) services_.metrics.TimeInvoke(link_.worker->device(), taken);
  std::unique_lock lock(mutex_);
  outcome_ = status;
  finished_ = true;
  const Done done = std::move(done_);
  const Admission::Ticket ticket = std::move(ticket_);
  lock.unlock();
  if (done) done(status);
}

void Invocation::ReleaseState(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  const bool cancelled = cancelled_;
  lock.unlock();
  // A failure may have written part of it. A caller that has given up cannot know if the call ran.
  if (!status.ok()) state_->Spoil(WithContext(status, "an earlier call failed"));
  if (cancelled) state_->Spoil(absl::CancelledError("an earlier call was cancelled"));
  state_.reset();
  if (call_.sequence) services_.sequences.Leave(*module_, *call_.sequence);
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
