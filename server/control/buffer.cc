#include "server/control/buffer.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {

namespace {

constexpr unsigned kNvidiaMajor = 195;

// The worker maps a memfd, so it must not be able to lose pages: that would kill the worker.
absl::StatusOr<local::v1::Memory::Kind> CheckImport(int fd, uint64_t size, bool vulkan) {
  struct stat about = {};
  struct statfs system = {};
  if (fstat(fd, &about) != 0 || fstatfs(fd, &system) != 0) return SystemError("the fd", errno);
  if (size == 0) return absl::InvalidArgumentError("imported memory cannot be empty");
  const bool nvidia = S_ISCHR(about.st_mode) && major(about.st_rdev) == kNvidiaMajor;
  if (nvidia && !vulkan) return local::v1::Memory::CUDA;
  if (nvidia) return local::v1::Memory::VULKAN;
  // The opaque fds of other hardware are dma-bufs, and lavapipe's are memfds.
  if (vulkan && system.f_type == DMA_BUF_MAGIC) {
    const off_t end = lseek(fd, 0, SEEK_END);
    if (end < 0) return SystemError("the dma-buf", errno);
    if (size <= static_cast<uint64_t>(end)) return local::v1::Memory::VULKAN;
    return absl::OutOfRangeError(absl::StrCat("the dma-buf holds ", end, " bytes, not ", size));
  }
  const int seals = fcntl(fd, F_GET_SEALS);
  if (!S_ISREG(about.st_mode) || system.f_type != TMPFS_MAGIC || seals < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the fd is neither a memfd of ordinary pages nor exported ",
                     vulkan ? "Vulkan" : "CUDA", " memory"));
  }
  if ((seals & F_SEAL_SHRINK) == 0) {
    return absl::InvalidArgumentError("the memfd must be sealed with F_SEAL_SHRINK");
  }
  if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) != 0 ||
      (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR) {
    return absl::InvalidArgumentError("the memfd must be readable and writable");
  }
  // Read again, since it could have shrunk before it was sealed.
  ASSIGN_OR_RETURN(const uint64_t held, FileSize(fd));
  if (size <= held) return vulkan ? local::v1::Memory::VULKAN : local::v1::Memory::HOST;
  return absl::OutOfRangeError(absl::StrCat("the memfd holds ", held, " bytes, not ", size));
}

const char* NounOf(local::v1::ImportFile::Kind kind) {
  if (kind == local::v1::ImportFile::KIND_UNSPECIFIED) return "buffer";
  return kind == local::v1::ImportFile::FILE ? "file" : "callback";
}

// The request that gives another worker the memory which `made` has given this one.
internal::CreateBuffer RestorationOf(internal::CreateBuffer made, const local::v1::Memory& memory) {
  if (made.imported() != local::v1::Memory::KIND_UNSPECIFIED || made.size() == 0) return made;
  made.set_restored(true);
  made.set_imported(memory.kind());
  if (memory.kind() == local::v1::Memory::VULKAN) {
    made.set_size(memory.size());
    *made.mutable_vulkan() = memory.vulkan();
  }
  return made;
}

}  // namespace

void Buffer::Create(const Link& link, uint64_t handle, Source source, const Created& created) {
  internal::Request request;
  request.set_id(link.worker->NewId());
  internal::CreateBuffer& create = *request.mutable_create_buffer();
  create.set_handle(handle);
  create.set_size(source.size);
  create.set_staging(source.staging);
  create.set_ipc_handle(source.ipc_handle);
  create.set_pooled(source.pooled);
  create.set_file(source.file);
  create.set_session(source.session);
  if (source.tenant) create.set_tenant(*source.tenant);
  const bool is_memory = source.file == local::v1::ImportFile::KIND_UNSPECIFIED;
  const int imported = source.fd.get();
  if (imported >= 0 && is_memory) {
    const auto kind = CheckImport(imported, source.size, source.vulkan.has_value());
    if (!kind.ok()) return created(kind.status());
    create.set_imported(*kind);
    if (source.vulkan) *create.mutable_vulkan() = *source.vulkan;
  }
  // If it is dropped after a failure, the worker lets go of whatever it has made.
  const auto buffer = std::make_shared<Buffer>(link, handle, source.size);
  buffer->pooled_ = source.pooled;
  buffer->file_ = source.file;
  // A copy of a callback's socket here would hide the worker's death from the client.
  if (is_memory) buffer->fd_ = std::move(source.fd);
  const bool counts = source.state || ((handle & kOwnHandle) == 0 && !source.pooled);
  // A client drops its staging with its ring.
  const bool may_survive = is_memory && (handle & kOwnHandle) == 0 && !source.pooled &&
                           !source.staging && link.device != nullptr;
  const absl::Status sent = link.worker->Call(
      request,
      [buffer, created, counts, may_survive, create](const absl::Status& status) {
        if (!status.ok()) return created(WithContext(status, buffer->device()));
        if (counts) buffer->link_.worker->buffer_bytes += buffer->counted_ = buffer->size_;
        if (may_survive && (buffer->fd_.valid() || buffer->size_ == 0)) {
          buffer->restoration_ = RestorationOf(create, buffer->memory_);
          buffer->link_.device->survivors().Add(buffer);
        }
        created(buffer);
      },
      {&imported, imported >= 0 ? 1U : 0U},
      [made = buffer.get(), exports = !source.state](internal::Reply& reply, UniqueFd fd) {
        made->memory_ = reply.memory();
        if (fd.valid() && exports) made->fd_ = std::move(fd);
      });
  if (!sent.ok()) created(sent);
}

Buffer::Buffer(Link link, uint64_t handle, uint64_t size)
    : device_(link.worker->device()), handle_(handle), size_(size), link_(std::move(link)) {}

Buffer::~Buffer() {
  link_.worker->buffer_bytes -= counted_;
  internal::Request request;
  request.set_release_buffer(handle_);
  link_.worker->Send(request);
  for (const Alias& alias : aliases_) {
    request.set_release_buffer(alias.handle);
    alias.worker->Send(request);
  }
}

Link Buffer::link() const {
  const std::lock_guard lock(mutex_);
  return link_;
}

std::shared_ptr<Worker> Buffer::worker() const {
  const std::lock_guard lock(mutex_);
  return link_.worker;
}

absl::Status Buffer::CheckIsMemory() const {
  if (file_ == local::v1::ImportFile::KIND_UNSPECIFIED) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("handle ", handle_, " is a ", NounOf(file_), ", not a buffer"));
}

absl::Status Buffer::CheckAlive() const {
  std::unique_lock lock(mutex_);
  absl::Status loss = lost_;
  lock.unlock();
  if (!restoration_) loss = worker()->health();
  if (loss.ok()) return loss;
  return WithContext(
      loss, absl::StrCat(pooled_ ? "pooled " : "", NounOf(file_), " ", handle_, " was lost"));
}

absl::Status Buffer::CheckOn(const Worker& worker) const {
  if (&worker == this->worker().get()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckAlive());
  if (worker.device() == device_)
    return absl::UnavailableError(device_ + "'s worker has been replaced");
  return absl::InvalidArgumentError(absl::StrCat(NounOf(file_), " ", handle_, " is on ", device_,
                                                 ", but the queue is on ", worker.device()));
}

absl::Status Buffer::CheckRange(uint64_t offset, uint64_t size) const {
  RETURN_IF_ERROR(CheckIsMemory());
  if (offset <= size_ && size <= size_ - offset) return CheckAlive();
  return absl::OutOfRangeError(absl::StrCat("the transfer needs ", size, " bytes at offset ",
                                            offset, ", but buffer ", handle_, " holds ", size_));
}

void Buffer::Write(uint64_t offset, std::string_view bytes, const Done& done) {
  const auto write = [self = shared_from_this(), offset, bytes](const Link& link,
                                                                const Done& then) {
    link.staging->Acquire(bytes.size(), [=](const absl::StatusOr<Staging::Lease>& block) {
      if (!block.ok()) return then(block.status());
      bytes.copy(reinterpret_cast<char*>((*block)->data()), bytes.size());
      self->Copy(*link.worker, *block, false, offset, bytes.size(),
                 [=](const absl::Status& status) {
                   if (status.ok()) self->NoteOverwritten(offset, bytes.size());
                   then(status);
                 });
    });
  };
  Persist(write, done, kMaxRetries);
}

void Buffer::Read(uint64_t offset, uint64_t size, std::string& bytes, const Done& done) {
  const auto read = [self = shared_from_this(), offset, size, &bytes](const Link& link,
                                                                      const Done& then) {
    if (const absl::Status trusted = self->CheckTrusted(); !trusted.ok()) return then(trusted);
    link.staging->Acquire(size, [=, &bytes](const absl::StatusOr<Staging::Lease>& block) {
      if (!block.ok()) return then(block.status());
      self->Copy(*link.worker, *block, true, offset, size, [=, &bytes](const absl::Status& status) {
        if (status.ok()) bytes.assign(reinterpret_cast<const char*>((*block)->data()), size);
        then(status);
      });
    });
  };
  Persist(read, done, kMaxRetries);
}

void Buffer::Copy(Worker& worker, const Staging::Lease& block, bool to_block, uint64_t offset,
                  uint64_t size, const Done& done) const {
  internal::Request request;
  request.set_id(worker.NewId());
  v1::Copy& copy = *request.mutable_submit()->mutable_submission()->mutable_copy();
  copy.set_source(to_block ? handle_ : block->handle);
  copy.set_source_offset(to_block ? offset : 0);
  copy.set_destination(to_block ? block->handle : handle_);
  copy.set_destination_offset(to_block ? 0 : offset);
  copy.set_size(size);
  const absl::Status sent =
      worker.Call(request, [block, done](const absl::Status& status) { done(status); });
  if (!sent.ok()) done(sent);
}

}  // namespace shunter::control
