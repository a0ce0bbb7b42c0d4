// A buffer's memory in the workers of other devices, for copies between them.
#include <algorithm>

#include "server/control/buffer.h"

namespace shunter::control {

void Buffer::ReachFrom(const std::shared_ptr<Worker>& worker, const Reached& reached) {
  if (worker == this->worker()) return reached(handle_);
  if (!fd_.valid()) return reached(absl::FailedPreconditionError("the memory has no fd"));
  if (memory_.kind() == local::v1::Memory::VULKAN) {
    return reached(absl::FailedPreconditionError("a Vulkan card's memory is its own worker's"));
  }
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find(aliases_, worker, &Alias::worker);
  if (found != aliases_.end()) {
    if (!found->outcome) return found->waiting.push_back(reached);
    const auto result =
        found->outcome->ok() ? absl::StatusOr<uint64_t>(found->handle) : *found->outcome;
    lock.unlock();
    return reached(result);
  }
  std::erase_if(aliases_,
                [](const Alias& old) { return old.outcome && !old.worker->health().ok(); });
  internal::Request request;
  request.set_id(worker->NewId());
  internal::CreateBuffer& create = *request.mutable_create_buffer();
  create.set_handle(kOwnHandle | request.id());
  create.set_size(size_);
  create.set_imported(memory_.kind());
  create.set_peer(true);
  aliases_.push_back({.worker = worker, .handle = create.handle(), .waiting = {reached}});
  lock.unlock();
  const auto settle = [self = shared_from_this(), worker](const absl::Status& status) {
    self->SettleAlias(worker, status);
  };
  if (const absl::Status sent = worker->Call(request, settle, std::array{fd_.get()}); !sent.ok()) {
    settle(sent);
  }
}

void Buffer::SettleAlias(const std::shared_ptr<Worker>& worker, const absl::Status& status) {
  std::unique_lock lock(mutex_);
  Alias& alias = *std::ranges::find(aliases_, worker, &Alias::worker);
  alias.outcome = status;
  const auto result = status.ok() ? absl::StatusOr<uint64_t>(alias.handle) : status;
  const std::vector<Reached> waiting = std::exchange(alias.waiting, {});
  lock.unlock();
  for (const Reached& reached : waiting) reached(result);
}

}  // namespace shunter::control
