#include "server/worker/buffer_table.h"

#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/module/limits.h"
#include "server/worker/client_file.h"

namespace shunter::worker {
namespace {

const char* KindOfHandle(const Buffer& buffer) {
  if (buffer.file) return "file";
  return buffer.callback ? "callback" : "buffer";
}

// A buffer is destroyed in the background, but stops counting as soon as it is let go.
struct CountedBuffer {
  std::shared_ptr<hal::Budget> tally;
  hal::Budget::Charge tallied;
  hal::Budget::Charge quota;
  std::shared_ptr<Buffer> buffer;
};

}  // namespace

void BufferTable::Create(const internal::CreateBuffer& request, absl::StatusOr<UniqueFd> fd,
                         std::function<void(const Result&)> made) {
  Made keep = [this, handle = request.handle(), made = std::move(made)](const Result& buffer) {
    if (buffer.ok()) {
      (*buffer)->handle = handle;
      buffers_[handle] = *buffer;
    }
    made(buffer);
  };
  if (!fd.ok()) return keep(fd.status());
  if (request.pooled()) {
    Account* const account = request.has_tenant() ? &quotas_.Of(request.tenant()) : nullptr;
    return keep(CreatePooled(request.size(), account));
  }
  if (request.file() != local::v1::ImportFile::KIND_UNSPECIFIED) {
    return CreateFile(request, *std::move(fd), std::move(keep));
  }
  CreateMemory(request, *std::move(fd), std::move(keep));
}

void BufferTable::CreateMemory(const internal::CreateBuffer& request, UniqueFd fd, Made made) {
  const auto create = [this, request, fd = std::make_shared<UniqueFd>(std::move(fd))]() -> Result {
    RETURN_IF_ERROR(CheckCount(request.staging()));
    auto buffer = Buffer::Create(device_, request, fd->get());
    if (!buffer.ok()) return Background::Needing(request.size(), buffer.status());
    (*buffer)->census = census_;
    return background_.Share(*std::move(buffer));
  };
  const bool imports =
      request.imported() != local::v1::Memory::KIND_UNSPECIFIED || !request.ipc_handle().empty();
  if (imports && !request.staging() && !request.restored()) {
    return background_.Run(Background::Kind::kMemory, create, std::move(made));
  }
  const auto counted = std::make_shared<CountedBuffer>(CountedBuffer{tally_});
  if (request.has_tenant() && !request.staging()) {
    auto charge = quotas_.Of(request.tenant()).TakeMemory(request.size());
    if (!charge.ok() && !request.restored()) return made(charge.status());
    if (charge.ok()) counted->quota = *std::move(charge);
  }
  const auto count = [counted, size = request.size(), made = std::move(made)](Result result) {
    // The plea's copies of this function may outlast the buffer.
    const auto own = std::make_shared<CountedBuffer>(std::move(*counted));
    if (!result.ok()) return made(result);
    own->buffer = *std::move(result);
    if (!own->buffer->staging || own->buffer->mirror) {
      own->tallied = own->tally->Take(size).value_or(nullptr);
    }
    made(std::shared_ptr<Buffer>(own, own->buffer.get()));
  };
  background_.Insist(Background::Kind::kMemory, 0, create, count);
}

absl::Status BufferTable::CheckCount(bool staging) const {
  if (census_.use_count() <= (staging ? kMaxBuffersWithStaging : kMaxBuffers)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("the device has its limit of ", kMaxBuffers,
                   " buffers, counting released ones that work still uses"));
}

BufferTable::Result BufferTable::CreatePooled(uint64_t size, Account* account) const {
  RETURN_IF_ERROR(CheckCount(false));
  if (size > module::kMaxBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a buffer of ", size, " bytes is over the limit of ", FormatBytes(module::kMaxBytes)));
  }
  auto buffer = std::make_shared<Buffer>();
  auto memory = std::make_unique<Pool::Pooled>(size);
  memory->account = account;
  buffer->pooled = memory.get();
  buffer->memory = std::move(memory);
  buffer->census = census_;
  return buffer;
}

absl::StatusOr<std::shared_ptr<void>> BufferTable::CountFile(const std::string& session) {
  absl::erase_if(session_censuses_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<void>& known = session_censuses_[session];
  if (known.use_count() >= kMaxFilesOfSession) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the session has its limit of ", kMaxFilesOfSession,
                     " files and callbacks on the device, counting released ones that work still "
                     "uses"));
  }
  if (file_census_.use_count() > kMaxFiles) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the device has its limit of ", kMaxFiles, " files and callbacks"));
  }
  std::shared_ptr<void> own = known.lock();
  if (!own) known = own = std::make_shared<bool>();
  return std::shared_ptr<void>(
      std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(file_census_, own));
}

void BufferTable::CreateFile(const internal::CreateBuffer& request, UniqueFd fd, Made made) {
  // Closing what a client has sent can block.
  const std::shared_ptr<UniqueFd> given =
      background_.Share(std::make_unique<UniqueFd>(std::move(fd)), Background::Kind::kFiles);
  const absl::StatusOr<std::shared_ptr<void>> counted = CountFile(request.session());
  if (!counted.ok()) return made(counted.status());
  if (request.file() == local::v1::ImportFile::CALLBACK) {
    auto callback = callbacks_.Adopt(given);
    if (!callback.ok()) return made(callback.status());
    return made(
        std::make_shared<Buffer>(Buffer{.callback = *std::move(callback), .census = *counted}));
  }
  background_.Run(
      Background::Kind::kFiles, [given] { return ClientFile::Adopt(given); },
      [census = *counted, made = std::move(made)](absl::StatusOr<ClientFile> file) {
        if (!file.ok()) return made(file.status());
        made(std::make_shared<Buffer>(
            Buffer{.file = std::make_shared<ClientFile>(*std::move(file)), .census = census}));
      });
}

BufferTable::Result BufferTable::FindBuffer(uint64_t handle) const {
  return Find(handle, "buffer");
}

BufferTable::Result BufferTable::FindFile(uint64_t handle) const { return Find(handle, "file"); }

BufferTable::Result BufferTable::FindCallback(uint64_t handle) const {
  return Find(handle, "callback");
}

BufferTable::Result BufferTable::Find(uint64_t handle, const char* kind) const {
  const auto found = buffers_.find(handle);
  if (found == buffers_.end()) {
    return absl::NotFoundError(absl::StrCat("the device has no ", kind, " ", handle));
  }
  const char* const actual = KindOfHandle(*found->second);
  if (std::string_view(actual) == kind) return found->second;
  return absl::InvalidArgumentError(absl::StrCat("a ", actual, " is given in place of a ", kind));
}

}  // namespace shunter::worker
