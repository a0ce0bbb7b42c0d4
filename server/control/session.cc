// What a session owns. Its submissions are in submit.cc.
#include "server/control/session.h"

#include <sys/resource.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/chain_text.h"
#include "server/control/limits.h"

namespace shunter::control {

void Session::CreateBuffer(std::string_view device, Buffer::Source source,
                           const std::function<void(absl::StatusOr<uint64_t>)>& created) {
  const absl::StatusOr<Device*> found = services_.supervisor.Find(device);
  if (!found.ok()) return created(found.status());
  // Each buffer holds an fd, and connections need the rest.
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  if (services_.handles.live(HandleKind::kBuffer) >= files.rlim_cur / 2) {
    return created(absl::ResourceExhaustedError(absl::StrCat(
        "the daemon has ", files.rlim_cur / 2, " buffers, which is half its limit of open files")));
  }
  if (!source.fd.valid()) source.tenant = tenant_;
  if (source.file != local::v1::ImportFile::KIND_UNSPECIFIED) source.session = id_;
  const uint64_t handle = services_.handles.Issue(HandleKind::kBuffer);
  const Buffer::Created keep = [self = shared_from_this(), handle, created](auto buffer) {
    if (buffer.ok()) return created(self->Add(handle, *std::move(buffer)));
    self->services_.handles.Retire(handle);
    created(buffer.status());
  };
  Buffer::CreateOn(**found, handle, std::make_shared<Buffer::Source>(std::move(source)), keep,
                   kMaxRetries);
}

absl::StatusOr<uint64_t> Session::CreateTimeline() {
  const uint64_t handle = services_.handles.Issue(HandleKind::kTimeline);
  return Add(handle, std::make_shared<HeldTimeline>(
                         HeldTimeline{std::make_shared<SharedTimeline>(handle)}));
}

absl::StatusOr<uint64_t> Session::CreateQueue(std::string_view device, int32_t priority,
                                              v1::DebugMode debug, uint64_t deadline_microseconds) {
  ASSIGN_OR_RETURN(const Device* found, services_.supervisor.Find(device));
  ASSIGN_OR_RETURN(priority, services_.admission.GrantPriority(tenant_, priority));
  if (!v1::DebugMode_IsValid(debug)) {
    return absl::InvalidArgumentError(
        absl::StrCat("debug mode ", debug, " is none that this daemon knows"));
  }
  return Add(services_.handles.Issue(HandleKind::kQueue),
             std::make_shared<Queue>(Queue{found, priority, debug, deadline_microseconds}));
}

absl::StatusOr<uint64_t> Session::Add(uint64_t handle, const Object& object) {
  const std::lock_guard lock(mutex_);
  if (ended_.ok() && objects_.size() < kMaxHandles) {
    objects_.emplace(handle, object);
    return handle;
  }
  services_.handles.Retire(handle);
  RETURN_IF_ERROR(ended_);
  return absl::ResourceExhaustedError(
      absl::StrCat("the session holds ", kMaxHandles, " handles, which is the limit"));
}

absl::Status Session::Release(uint64_t handle) {
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(ended_);
  const auto node = objects_.extract(handle);
  if (!node) return services_.handles.ExplainAbsence(handle, Handles::KindOf(handle));
  services_.handles.Retire(handle);
  if (Handles::KindOf(handle) == HandleKind::kQueue) {
    released_queues_.push_back(handle);
    if (released_queues_.size() > kMaxRememberedQueues) released_queues_.pop_front();
  }
  absl::erase_if(grants_, [&](const auto& grant) { return grant.second.first == handle; });
  for (const Ring& ring : rings_) {
    internal::Request request;
    request.mutable_revoke()->set_client(ring.client);
    request.mutable_revoke()->set_handle(handle);
    ring.worker->Send(request);
  }
  lock.unlock();
  const auto* held = std::get_if<std::shared_ptr<HeldTimeline>>(&node.mapped());
  if (held != nullptr && (*held)->may_signal) (*held)->timeline->RemoveSignaller();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Buffer>> Session::FindBuffer(uint64_t handle) const {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(auto buffer, FindLocked<Buffer>(handle, HandleKind::kBuffer));
  RETURN_IF_ERROR(buffer->CheckIsMemory());
  return buffer;
}

absl::StatusOr<std::shared_ptr<SharedTimeline>> Session::FindTimeline(uint64_t handle,
                                                                      Right right) const {
  const std::lock_guard lock(mutex_);
  return FindTimelineLocked(handle, right);
}

absl::StatusOr<std::shared_ptr<SharedTimeline>> Session::FindTimelineLocked(uint64_t handle,
                                                                            Right right) const {
  ASSIGN_OR_RETURN(const auto held, FindLocked<HeldTimeline>(handle, HandleKind::kTimeline));
  if (right == Right::kWait || held->may_signal) return held->timeline;
  return absl::PermissionDeniedError(
      absl::StrCat("timeline ", handle, " was granted for waiting only"));
}

Session::Summary Session::Summarize() const {
  const std::lock_guard lock(mutex_);
  Summary summary = {.released_queues = {released_queues_.begin(), released_queues_.end()},
                     .finished = finished_,
                     .failed = failed_,
                     .local = joined_};
  for (const auto& [handle, object] : objects_) {
    if (const auto* buffer = std::get_if<std::shared_ptr<Buffer>>(&object)) {
      summary.buffer_bytes += (*buffer)->size();
    } else if (const auto* queue = std::get_if<std::shared_ptr<Queue>>(&object)) {
      summary.queues.push_back({handle, (*queue)->device->name(), (*queue)->priority});
    }
  }
  std::ranges::sort(summary.queues, {}, &Summary::Queue::handle);
  return summary;
}

void Session::CountFinished(const std::string& device, absl::StatusCode code, uint64_t count) {
  services_.metrics.CountSubmission(device, code, count);
  finished_ += count;
  if (code != absl::StatusCode::kOk) failed_ += count;
}

Viewer Session::View() const {
  const std::lock_guard lock(mutex_);
  Viewer viewer = {.queues = {released_queues_.begin(), released_queues_.end()}};
  for (const auto& [handle, object] : objects_) {
    if (const auto* held = std::get_if<std::shared_ptr<HeldTimeline>>(&object)) {
      viewer.timelines[(*held)->timeline->handle()] = handle;
    } else if (Handles::KindOf(handle) == HandleKind::kQueue) {
      viewer.queues.insert(handle);
    }
  }
  return viewer;
}

absl::Status Session::Join() {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(ended_);
  if (std::exchange(joined_, true))
    return absl::AlreadyExistsError("the session has a local connection");
  return absl::OkStatus();
}

void Session::AdoptHold(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (ended_.ok()) {
    ++holds_[id];
  } else {
    services_.catalog.DropHolds(id, 1, nullptr, tenant());
  }
}

bool Session::DropHold(const std::string& id, Done done) {
  const std::lock_guard lock(mutex_);
  const auto found = holds_.find(id);
  if (found == holds_.end()) return false;
  if (--found->second == 0) holds_.erase(found);
  services_.catalog.DropHolds(id, 1, std::move(done), tenant());
  return true;
}

void Session::End() {
  std::unique_lock lock(mutex_);
  if (!ended_.ok()) return;
  ended_ = services_.admission.CheckOpen();
  ended_.Update(absl::CancelledError("the session has ended"));
  grants_.clear();
  for (const Ring& ring : rings_) {
    internal::Request request;
    request.set_detach_client(ring.client);
    ring.worker->Send(request);
  }
  // The latest first: cancelling the head of a queue would let the work behind it start.
  for (auto next = pending_.rbegin(); next != pending_.rend(); ++next) {
    if (next->second.request != 0) next->second.worker->Cancel(next->second.request);
  }
  for (const auto& [id, count] : std::exchange(holds_, {})) {
    services_.catalog.DropHolds(id, count, nullptr, tenant());
  }
  const auto objects = std::exchange(objects_, {});
  lock.unlock();
  for (const auto& [handle, object] : objects) {
    services_.handles.Retire(handle);
    const auto* held = std::get_if<std::shared_ptr<HeldTimeline>>(&object);
    if (held != nullptr && (*held)->may_signal) {
      (*held)->timeline->Fail(
          absl::CancelledError("a session that could signal the timeline has ended"));
    }
  }
}

}  // namespace shunter::control
