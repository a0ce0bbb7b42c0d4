#include "server/api/kserve/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/api/kserve/limits.h"
#include "server/control/session.h"

namespace shunter::api::kserve {
namespace {

std::string Label(const std::string& name) { return "shared memory region " + Quote(name); }

bool Fits(uint64_t offset, uint64_t size, uint64_t whole) {
  return offset <= whole && size <= whole - offset;
}

absl::Status Shrunk(const Region& region) {
  return absl::InvalidArgumentError(
      absl::StrCat(Label(region.name), ": ", Quote(region.key), " has shrunk below the ",
                   region.offset + region.size, " bytes that were registered"));
}

absl::Status CheckLength(const char* what, const std::string& text) {
  if (!text.empty() && text.size() <= kMaxRegionNameLength) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the ", what, " has ", text.size(), " bytes; it must have 1 to ", kMaxRegionNameLength));
}

absl::StatusOr<UniqueFd> Open(const std::string& key, uint64_t offset, uint64_t size) {
  RETURN_IF_ERROR(CheckLength("key", key));
  const size_t start = key.find_first_not_of('/');
  if (start == std::string::npos || key.find('/', start) != std::string::npos ||
      key.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("the key " + Quote(key) +
                                      " is not a name for shm_open, such as \"/input\"");
  }
  // Without O_NONBLOCK, opening something that is not a file could wait for ever.
  UniqueFd file(shm_open(key.c_str(), O_RDWR | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC, 0));
  if (!file.valid()) {
    const int error = errno;
    if (error != ELOOP) return SystemError("cannot open " + Quote(key), error);
  }
  struct stat about = {};
  if (!file.valid() || fstat(file.get(), &about) != 0 || !S_ISREG(about.st_mode)) {
    return absl::InvalidArgumentError(Quote(key) + " is not a regular file");
  }
  if (!Fits(offset, size, about.st_size)) {
    return absl::InvalidArgumentError(absl::StrCat(size, " bytes at offset ", offset,
                                                   " run past the end of ", Quote(key),
                                                   ", which has ", about.st_size, " bytes"));
  }
  return file;
}

absl::StatusOr<control::Link> FindLink(const Region& region, bool allowed,
                                       const control::Supervisor& supervisor) {
  if (!allowed) {
    return absl::FailedPreconditionError(
        "CUDA shared memory is off; start shunterd with --allow-cuda-shared-memory");
  }
  RETURN_IF_ERROR(CheckLength("name", region.name));
  RETURN_IF_ERROR(CheckLength("handle", region.key));
  ASSIGN_OR_RETURN(const control::Device* device,
                   supervisor.Find(absl::StrCat("cuda:", region.device_id)));
  return device->link();
}

}  // namespace

absl::Status RegionRange::Read(char* to, control::Copies& later) const {
  if (region->buffer) {
    later.AddRead(place(), to);
    return absl::OkStatus();
  }
  std::span bytes(to, size);
  for (uint64_t at = region->offset + offset; !bytes.empty();) {
    const ssize_t count = pread(region->file.get(), bytes.data(), bytes.size(), at);
    if (count == 0) return Shrunk(*region);
    if (count < 0) {
      const int error = errno;
      if (error == EINTR) continue;
      return SystemError("cannot read " + Label(region->name), error);
    }
    bytes = bytes.subspan(count);
    at += count;
  }
  return absl::OkStatus();
}

absl::Status RegionRange::Write(std::string_view bytes, control::Copies& later) const {
  if (bytes.size() > size) {
    return absl::InvalidArgumentError(absl::StrCat("it has ", bytes.size(),
                                                   " bytes, but its shared_memory_byte_size in ",
                                                   Label(region->name), " is ", size));
  }
  if (region->buffer) {
    later.AddWrite(bytes, place());
    return absl::OkStatus();
  }
  uint64_t at = region->offset + offset;
  // Or the write would grow the object again.
  ASSIGN_OR_RETURN(const uint64_t whole, FileSize(region->file.get()));
  if (!Fits(at, bytes.size(), whole)) return Shrunk(*region);
  while (!bytes.empty()) {
    const ssize_t count = pwrite(region->file.get(), bytes.data(), bytes.size(), at);
    if (count < 0) {
      const int error = errno;
      if (error == EINTR) continue;
      return SystemError("cannot write " + Label(region->name), error);
    }
    bytes.remove_prefix(count);
    at += count;
  }
  return absl::OkStatus();
}

absl::Status Regions::RegisterSystem(const std::string& name, const std::string& key,
                                     uint64_t offset, uint64_t size) {
  if (!allow_system_) {
    return absl::FailedPreconditionError(
        "system shared memory is off; start shunterd with --allow-system-shared-memory");
  }
  RETURN_IF_ERROR(WithContext(CheckLength("name", name), Label(name)));
  absl::StatusOr<UniqueFd> file = Open(key, offset, size);
  if (!file.ok()) return WithContext(file.status(), Label(name));
  return Add({name, key, offset, size, *std::move(file)});
}

void Regions::RegisterCuda(Region region, const control::Services& services,
                           const control::Done& done) {
  const auto pending = std::make_shared<Region>(std::move(region));
  const absl::StatusOr<control::Link> link = FindLink(*pending, allow_cuda_, services.supervisor);
  if (!link.ok()) return done(WithContext(link.status(), Label(pending->name)));
  // No session has it, so only its number is needed.
  const uint64_t handle = services.handles.Issue(control::HandleKind::kBuffer);
  services.handles.Retire(handle);
  control::Buffer::Create(*link, handle, {.size = pending->size, .ipc_handle = pending->key},
                          [this, pending, done](const auto& buffer) {
                            if (!buffer.ok())
                              return done(WithContext(buffer.status(), Label(pending->name)));
                            pending->buffer = *buffer;
                            done(Add(std::move(*pending)));
                          });
}

absl::Status Regions::Add(Region added) {
  const auto region = std::make_shared<const Region>(std::move(added));
  const std::string& name = region->name;
  const std::lock_guard lock(mutex_);
  if (regions_.contains(name)) {
    return absl::AlreadyExistsError(Label(name) + " is already registered");
  }
  if (regions_.size() >= kMaxRegions) {
    return absl::ResourceExhaustedError(absl::StrCat(Label(name), ": the limit of ", kMaxRegions,
                                                     " regions is reached; unregister some"));
  }
  regions_.emplace(name, region);
  return absl::OkStatus();
}

void Regions::Unregister(Region::Kind kind, const std::string& name) {
  // Closed after the lock is released, since the last close frees the object's pages.
  decltype(regions_) removed;
  const std::lock_guard lock(mutex_);
  auto [next, end] =
      name.empty() ? std::pair(regions_.begin(), regions_.end()) : regions_.equal_range(name);
  while (next != end) {
    const auto entry = next++;
    if (entry->second->kind() == kind) removed.insert(regions_.extract(entry));
  }
}

absl::StatusOr<std::vector<std::shared_ptr<const Region>>> Regions::List(
    Region::Kind kind, const std::string& name) const {
  std::vector<std::shared_ptr<const Region>> listed;
  if (name.empty()) {
    const std::lock_guard lock(mutex_);
    for (const auto& entry : regions_) {
      if (entry.second->kind() == kind) listed.push_back(entry.second);
    }
  } else {
    ASSIGN_OR_RETURN(listed.emplace_back(), Get(name));
    if (listed.back()->kind() != kind) {
      return absl::NotFoundError(Label(name) + " is of the other kind");
    }
  }
  return listed;
}

absl::StatusOr<RegionRange> Regions::Find(const std::string& name, uint64_t offset,
                                          uint64_t size) const {
  ASSIGN_OR_RETURN(auto region, Get(name));
  if (!Fits(offset, size, region->size)) {
    return absl::InvalidArgumentError(absl::StrCat(size, " bytes at offset ", offset,
                                                   " run past the end of ", Label(name),
                                                   ", which has ", region->size, " bytes"));
  }
  if (region->buffer && !region->buffer->CheckAlive().ok()) {
    return absl::FailedPreconditionError(Label(name) + " went with the worker of " +
                                         region->buffer->device() +
                                         "; unregister it and register it again");
  }
  return RegionRange{std::move(region), offset, size};
}

absl::StatusOr<std::shared_ptr<const Region>> Regions::Get(const std::string& name) const {
  const std::lock_guard lock(mutex_);
  const auto found = regions_.find(name);
  if (found != regions_.end()) return found->second;
  return absl::NotFoundError(
      Label(name) + " is not registered" +
      (allow_system_ || allow_cuda_ ? "" : " (see --allow-system-shared-memory)"));
}

}  // namespace shunter::api::kserve
