// What becomes of a buffer when its worker dies.
#include <fcntl.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/buffer.h"

namespace shunter::control {

void Buffer::CreateOn(const Device& device, uint64_t handle, const std::shared_ptr<Source>& source,
                      const Created& created, int retries) {
  device.WhenReady(kNever, [=, &device](const absl::StatusOr<Link>& link) {
    if (!link.ok()) return created(link.status());
    // A copy of the fd is kept for the next attempt. Closing a client's file could block.
    const bool repeats = retries > 0 && source->file == local::v1::ImportFile::KIND_UNSPECIFIED;
    if (!repeats) return Create(*link, handle, std::move(*source), created);
    Source attempt = {.size = source->size,
                      .staging = source->staging,
                      .ipc_handle = source->ipc_handle,
                      .vulkan = source->vulkan,
                      .pooled = source->pooled,
                      .state = source->state,
                      .tenant = source->tenant};
    if (source->fd.valid()) {
      attempt.fd = UniqueFd(fcntl(source->fd.get(), F_DUPFD_CLOEXEC, 0));
      if (!attempt.fd.valid()) return created(SystemError("cannot copy the fd", errno));
    }
    Create(*link, handle, std::move(attempt), [=, &device, worker = link->worker](auto buffer) {
      if (buffer.ok() || worker->health().ok()) return created(std::move(buffer));
      CreateOn(device, handle, source, created, retries - 1);
    });
  });
}

void Buffer::Suspect(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  suspicion_ = cause;
  overwritten_ = {};
  suspect_ = size_ > 0;
  // Its worker may live on, if this was another's doing, and would run clients' reads unasked,
  // as well as those that it holds already.
  internal::Request request;
  request.mutable_revoke()->set_handle(handle_);
  link_.worker->Send(request);
}

absl::Status Buffer::CheckTrusted() const {
  if (!suspect_) return absl::OkStatus();
  const std::lock_guard lock(mutex_);
  return absl::DataLossError(
      absl::StrCat("buffer ", handle_, " is suspect, since it may have changed when ",
                   suspicion_.message(), "; overwrite all of it, or trust it"));
}

void Buffer::NoteOverwritten(uint64_t offset, uint64_t size) {
  if (!suspect_) return;
  const std::lock_guard lock(mutex_);
  overwritten_.Add(offset, size);
  if (overwritten_.HasAll(size_)) suspect_ = false;
}

void Buffer::Restore(const Link& link, const std::function<void()>& done) {
  if (!restoration_ || !CheckAlive().ok()) return done();
  const auto settle = [self = shared_from_this(), link, done](const absl::Status& status) {
    // If this worker has died too, the next gets its turn.
    if (link.worker->health().ok()) {
      const std::lock_guard lock(self->mutex_);
      if (status.ok()) {
        self->link_ = link;
        link.worker->buffer_bytes += self->counted_;
      } else {
        self->lost_ = absl::UnavailableError(
            absl::StrCat(self->device_, "'s new worker cannot take it over: ", status.message()));
      }
    }
    done();
  };
  internal::Request request;
  request.set_id(link.worker->NewId());
  *request.mutable_create_buffer() = *restoration_;
  const int fd = fd_.get();
  const bool imports = restoration_->imported() != local::v1::Memory::KIND_UNSPECIFIED;
  const absl::Status sent = link.worker->Call(request, settle, {&fd, imports ? 1U : 0U});
  if (!sent.ok()) settle(sent);
}

void Buffer::Persist(const Transfer& transfer, const Done& done, int retries) {
  const Link used = link();
  transfer(used, [=, self = shared_from_this()](const absl::Status& status) {
    if (status.ok() || retries == 0 || !self->restoration_ || used.worker->health().ok()) {
      return done(status);
    }
    used.device->WhenReady(kNever, [=](const absl::StatusOr<Link>& next) {
      const absl::Status alive = next.ok() ? self->CheckAlive() : next.status();
      if (!alive.ok()) return done(alive);
      self->Persist(transfer, done, retries - 1);
    });
  });
}

}  // namespace shunter::control
