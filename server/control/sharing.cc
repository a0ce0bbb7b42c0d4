// What a session shares beyond itself: grants to other sessions, and rings to workers.

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"
#include "server/control/session.h"

namespace shunter::control {

absl::StatusOr<std::string> Session::Grant(uint64_t handle, bool may_signal) {
  ASSIGN_OR_RETURN(const std::string secret, NewSecret());
  const std::lock_guard lock(mutex_);
  if (Handles::KindOf(handle) == HandleKind::kTimeline) {
    RETURN_IF_ERROR(
        FindTimelineLocked(handle, may_signal ? Right::kSignal : Right::kWait).status());
  } else {
    ASSIGN_OR_RETURN(const auto buffer, FindLocked<Buffer>(handle, HandleKind::kBuffer));
    RETURN_IF_ERROR(buffer->CheckIsMemory());
  }
  if (grants_.size() >= kMaxGrants) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the session has ", kMaxGrants, " grants that nobody has accepted, which is the limit"));
  }
  grants_[secret] = {handle, may_signal};
  return id_ + secret;
}

absl::StatusOr<v1::AcceptResponse> Session::Accept(Session& granter, const std::string& token,
                                                   HandleKind kind) {
  std::unique_lock lock(granter.mutex_);
  const auto found = granter.grants_.find(token.substr(granter.id_.size()));
  if (found == granter.grants_.end()) return UnknownToken();
  const auto [granted, may_signal] = found->second;
  if (Handles::KindOf(granted) != kind) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the token is for a ", NameOf(Handles::KindOf(granted)), ", not a ", NameOf(kind)));
  }
  granter.grants_.erase(found);

  v1::AcceptResponse response;
  Object object = granter.objects_.at(granted);
  std::shared_ptr<SharedTimeline> signalled;
  if (auto* held = std::get_if<std::shared_ptr<HeldTimeline>>(&object)) {
    *held = std::make_shared<HeldTimeline>(HeldTimeline{(*held)->timeline, may_signal});
    response.set_may_signal(may_signal);
    if (may_signal) signalled = (*held)->timeline;
    if (may_signal) signalled->AddSignaller();
  } else {
    const Buffer& buffer = *std::get<std::shared_ptr<Buffer>>(object);
    response.set_device(buffer.device());
    response.set_size(buffer.size());
  }
  lock.unlock();

  const absl::StatusOr<uint64_t> handle = Add(services_.handles.Issue(kind), object);
  if (!handle.ok() && signalled) signalled->RemoveSignaller();
  RETURN_IF_ERROR(handle.status());
  response.set_handle(*handle);
  return response;
}

absl::Status Session::UnknownToken() {
  return absl::NotFoundError(
      "no grant has this token: it has been used, or the handle that it was made from has ended");
}

absl::Status Session::AddRing(const Ring& ring, absl::FunctionRef<absl::Status()> attach) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(ended_);
  if (std::ranges::count(rings_, ring.worker, &Ring::worker) > 0) {
    return absl::AlreadyExistsError("the session has a ring to " + ring.worker->device());
  }
  RETURN_IF_ERROR(attach());
  rings_.push_back(ring);
  return absl::OkStatus();
}

void Session::RemoveRing(const Ring& ring) {
  const std::lock_guard lock(mutex_);
  std::erase_if(rings_, [&](const Ring& other) { return other.worker == ring.worker; });
}

}  // namespace shunter::control
