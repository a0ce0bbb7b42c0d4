#include "server/control/buffer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::control {

void Buffer::Create(const Link& link, uint64_t handle, uint64_t size, const Created& created) {
  internal::Request request;
  request.set_id(link.worker->NewId());
  request.mutable_create_buffer()->set_handle(handle);
  request.mutable_create_buffer()->set_size(size);
  const absl::Status sent = link.worker->Call(request, [=](const absl::Status& status) {
    if (status.ok()) {
      created(std::make_shared<Buffer>(link, handle, size));
    } else {
      created(WithContext(status, link.worker->device()));
    }
  });
  if (!sent.ok()) created(sent);
}

Buffer::Buffer(Link link, uint64_t handle, uint64_t size)
    : link_(std::move(link)), handle_(handle), size_(size) {
  link_.worker->buffer_bytes += size_;
}

Buffer::~Buffer() {
  link_.worker->buffer_bytes -= size_;
  internal::Request request;
  request.set_release_buffer(handle_);
  link_.worker->Send(request);
}

absl::Status Buffer::CheckAlive() const {
  const absl::Status health = link_.worker->health();
  if (health.ok()) return health;
  return WithContext(health, absl::StrCat("buffer ", handle_, " was lost"));
}

absl::Status Buffer::CheckOn(const Worker& worker) const {
  if (&worker == link_.worker.get()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckAlive());
  return absl::InvalidArgumentError(absl::StrCat("buffer ", handle_, " is on ",
                                                 link_.worker->device(), ", but the queue is on ",
                                                 worker.device()));
}

absl::Status Buffer::CheckRange(uint64_t offset, uint64_t size) const {
  if (offset <= size_ && size <= size_ - offset) return CheckAlive();
  return absl::OutOfRangeError(absl::StrCat("the transfer needs ", size, " bytes at offset ",
                                            offset, ", but buffer ", handle_, " holds ", size_));
}

void Buffer::Write(uint64_t offset, std::string_view bytes, Done done) {
  link_.staging->Acquire(bytes.size(), [self = shared_from_this(), offset, bytes,
                                        done = std::move(done)](const auto& block) {
    if (!block.ok()) return done(block.status());
    std::ranges::copy(std::as_bytes(std::span(bytes)), (*block)->data());
    self->Copy(*block, false, offset, bytes.size(), done);
  });
}

void Buffer::Read(uint64_t offset, uint64_t size, std::string& bytes, Done done) {
  link_.staging->Acquire(
      size, [self = shared_from_this(), offset, size, &bytes,
             done = std::move(done)](const absl::StatusOr<Staging::Lease>& block) {
        if (!block.ok()) return done(block.status());
        self->Copy(*block, true, offset, size, [=, &bytes](const absl::Status& status) {
          if (status.ok()) bytes.assign(reinterpret_cast<const char*>((*block)->data()), size);
          done(status);
        });
      });
}

void Buffer::Copy(const Staging::Lease& block, bool to_block, uint64_t offset, uint64_t size,
                  const Done& done) {
  internal::Request request;
  request.set_id(link_.worker->NewId());
  v1::Copy& copy = *request.mutable_submit()->mutable_submission()->mutable_copy();
  copy.set_source(to_block ? handle_ : block->handle);
  copy.set_source_offset(to_block ? offset : 0);
  copy.set_destination(to_block ? block->handle : handle_);
  copy.set_destination_offset(to_block ? 0 : offset);
  copy.set_size(size);
  const absl::Status sent =
      link_.worker->Call(request, [block, done](const absl::Status& status) { done(status); });
  if (!sent.ok()) done(sent);
}

}  // namespace shunter::control
