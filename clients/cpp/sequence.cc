#include "clients/cpp/sequence.h"

#include "absl/strings/str_cat.h"
#include "base/data_type.h"
#include "base/status.h"
#include "clients/cpp/fork.h"

namespace shunter::client {

Sequence::Sequence() : states_(std::make_shared<internal::States>(/*has_queue=*/true)) {}

void Sequence::End() const {
  if (!internal::Forked()) states_->End();
}

namespace internal {

absl::Status States::CheckNotEnded() const {
  return ended_ ? absl::FailedPreconditionError("the sequence has ended") : absl::OkStatus();
}

absl::StatusOr<std::string> States::device() {
  RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckNotEnded());
  return device_;
}

absl::Status States::CheckModuleLocked(const Resolved& resolved) const {
  if (calls_ == 0 || resolved.id == module_) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("the sequence has the state of module ", module_,
                   ", which has been replaced or is not the one called; start another"));
}

absl::Status States::CheckModule(const Resolved& resolved) {
  const std::lock_guard lock(mutex_);
  return CheckModuleLocked(resolved);
}

absl::StatusOr<States::Bound> States::Bind(const std::shared_ptr<Connection>& connection,
                                           const Resolved& resolved, const std::string& device,
                                           const Patience& patience) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckNotEnded());
  if (*broken_) {
    return absl::FailedPreconditionError(
        "the sequence has lost its state, since a worker died during one of its calls; start "
        "another");
  }
  RETURN_IF_ERROR(CheckModuleLocked(resolved));
  if (device_.empty() && has_queue_) {
    ASSIGN_OR_RETURN(const uint64_t handle, connection->CreateQueue(device, {}, patience));
    queue_ = std::make_shared<Resource>(connection, handle, device);
  }
  if (device_.empty()) device_ = device;
  if (device != device_) {
    return absl::InvalidArgumentError(absl::StrCat("the sequence's state is on ", device_,
                                                   ", but the call is for ", Quote(device)));
  }
  RETURN_IF_ERROR(AddMissing(connection, resolved, patience));

  Bound bound;
  if (queue_) bound.queue = bound.resources.emplace_back(queue_)->handle;
  for (const Tensor& state : resolved.states) {
    const Kept& kept = kept_.at(state.name);
    if (kept.type != state.type || kept.shape != state.shape) {
      return absl::InvalidArgumentError(
          absl::StrCat(resolved.label, ": state ", Quote(state.name), " is ",
                       FormatTensorType(static_cast<shunter::DataType>(state.type), state.shape),
                       ", but the sequence holds ",
                       FormatTensorType(static_cast<shunter::DataType>(kept.type), kept.shape)));
    }
    bound.tensors.push_back(
        {&state.name, kept.buffer->handle, kept.offset, state.type, state.shape});
    if (bound.resources.empty() || bound.resources.back() != kept.buffer) {
      bound.resources.push_back(kept.buffer);
    }
  }
  if (calls_++ == 0) module_ = resolved.id;
  return bound;
}

void States::Retract() {
  const std::lock_guard lock(mutex_);
  if (--calls_ > 0) return;
  device_.clear();
  Drop();
}

// They share a buffer, since on a GPU each takes at least 2 MiB.
absl::Status States::AddMissing(const std::shared_ptr<Connection>& connection,
                                const Resolved& resolved, const Patience& patience) {
  std::map<std::string, Kept> added;
  uint64_t size = 0;
  for (const Tensor& state : resolved.states) {
    if (kept_.contains(state.name)) continue;
    added[state.name] = {state.type, state.shape, nullptr, size};
    size += Padded(BytesOf(state.type, state.shape));
  }
  if (added.empty()) return absl::OkStatus();
  const absl::StatusOr<uint64_t> handle = connection->CreateBuffer(device_, size, patience);
  RETURN_IF_ERROR(WithContext(handle.status(), "the state of " + resolved.label));
  const auto buffer = std::make_shared<Resource>(connection, *handle, device_, size);
  for (auto& [name, kept] : added) kept.buffer = buffer;
  kept_.merge(added);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> States::TakeBuffer(const std::shared_ptr<Connection>& connection,
                                          uint64_t size, const Patience& patience) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Resource> buffer = std::move(idle_);
  if (!buffer || buffer->size < size) {
    ASSIGN_OR_RETURN(const uint64_t handle, connection->CreateBuffer(device_, size, patience));
    buffer = std::make_shared<Resource>(connection, handle, device_, size);
  }
  return Access::Make<Buffer>(std::move(buffer));
}

void States::ReturnBuffer(const Buffer& buffer) {
  const std::lock_guard lock(mutex_);
  if (!ended_) idle_ = Access::Of(buffer);
}

void States::End() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  Drop();
}

void States::Drop() {
  kept_.clear();
  idle_.reset();
  queue_.reset();
}

}  // namespace internal
}  // namespace shunter::client
