#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "base/status.h"

namespace shunter {

UniqueFd::~UniqueFd() {
  if (valid()) close(fd_);
}

absl::StatusOr<Mapping> Mapping::Shared(int fd, uint64_t size, Access access) {
  return Map(fd, size, access == Access::kRead ? PROT_READ : PROT_READ | PROT_WRITE, MAP_SHARED);
}

absl::StatusOr<Mapping> Mapping::SharedInHugePages(int fd, uint64_t size) {
  constexpr uint64_t kHugePage = 2 << 20;
  // MADV_COLLAPSE, from Linux 6.1. Unlike MADV_HUGEPAGE, it works on a memfd by default.
  constexpr int kCollapse = 25;
  if (size < kHugePage) return Shared(fd, size, Access::kReadWrite);

  // Only an aligned mapping can have them, so it is cut out of a larger one.
  const uint64_t page = sysconf(_SC_PAGESIZE);
  const uint64_t length = (size + page - 1) / page * page;
  ASSIGN_OR_RETURN(Mapping room,
                   Map(-1, length + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS));
  const uint64_t skipped = -reinterpret_cast<uintptr_t>(room.bytes_.data()) % kHugePage;
  std::byte* const start = room.bytes_.data() + skipped;
  if (mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const int error = errno;
    return SystemError("cannot map " + FormatBytes(size), error);
  }
  if (skipped > 0) munmap(room.bytes_.data(), skipped);
  munmap(start + length, kHugePage - skipped);
  room.bytes_ = {start, size};

  // The kernel collapses only a range that has a page already.
  for (uint64_t offset = 0; offset < size; offset += kHugePage) {
    madvise(start + offset, page, MADV_POPULATE_READ);
  }
  madvise(start, size / kHugePage * kHugePage, kCollapse);
  return room;
}

absl::StatusOr<Mapping> Mapping::Anonymous(uint64_t size) {
  return Map(-1, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
}

absl::StatusOr<Mapping> Mapping::Map(int fd, uint64_t size, int protection, int flags) {
  Mapping mapping;
  if (size == 0) return mapping;
  void* address = mmap(nullptr, size, protection, flags, fd, 0);
  if (address == MAP_FAILED) {
    const int error = errno;
    return SystemError("cannot map " + FormatBytes(size), error);
  }
  mapping.bytes_ = {static_cast<std::byte*>(address), size};
  return mapping;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path, int flags) {
  UniqueFd fd(open(path.c_str(), flags | O_CLOEXEC, 0666));
  if (const int error = errno; !fd.valid()) {
    return SystemError("cannot open " + Quote(path.native()), error);
  }
  return fd;
}

absl::StatusOr<UniqueFd> CreateSharedMemory(const char* label, uint64_t size) {
  UniqueFd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    const int error = errno;
    return SystemError("cannot create " + FormatBytes(size) + " of shared memory", error);
  }
  return fd;
}

absl::StatusOr<uint64_t> FileSize(int fd) {
  struct stat about = {};
  if (fstat(fd, &about) != 0) return SystemError("cannot read a file's size", errno);
  if (!S_ISREG(about.st_mode)) return absl::InvalidArgumentError("not a regular file");
  return about.st_size;
}

absl::Status WriteAll(int fd, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return SystemError("cannot write", errno);
    bytes = bytes.subspan(written);
  }
  return absl::OkStatus();
}

absl::Status ReadAt(int fd, uint64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t size =
        TEMP_FAILURE_RETRY(pread(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (size < 0) return SystemError("cannot read", errno);
    if (size == 0) return absl::OutOfRangeError("the file ends early");
    offset += size;
    bytes = bytes.subspan(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, uint64_t max_size) {
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY));
  std::string contents;
  std::array<char, 65536> block;
  while (true) {
    const ssize_t size = read(fd.get(), block.data(), block.size());
    if (size == 0) return contents;
    if (const int error = errno; size < 0) {
      if (error == EINTR) continue;
      return SystemError("cannot read " + Quote(path.native()), error);
    }
    contents.append(block.data(), size);
    if (contents.size() > max_size) {
      return absl::InvalidArgumentError(Quote(path.native()) + " is larger than the limit of " +
                                        FormatBytes(max_size));
    }
  }
}

absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path directory = path.has_parent_path() ? path.parent_path() : ".";
  std::string partial = directory / ".partial-XXXXXX";
  const std::string action = "cannot write " + Quote(path.native());
  const UniqueFd fd(mkostemp(partial.data(), O_CLOEXEC));
  if (!fd.valid()) return SystemError(action, errno);
  absl::Status status = WithContext(WriteAll(fd.get(), std::as_bytes(std::span(contents))), action);
  if (status.ok() && (fsync(fd.get()) != 0 || rename(partial.c_str(), path.c_str()) != 0)) {
    status = SystemError(action, errno);
  }
  if (!status.ok()) {
    unlink(partial.c_str());
    return status;
  }
  return SyncDirectory(directory);
}

absl::Status SyncDirectory(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(path, O_RDONLY | O_DIRECTORY));
  if (fsync(fd.get()) != 0) return SystemError("cannot sync a directory", errno);
  return absl::OkStatus();
}

std::filesystem::path ProgramDirectory() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
}

}  // namespace shunter
