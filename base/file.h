// Owners for file descriptors and mappings, and whole reads and writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace shunter {

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A memory mapping. It does not need its fd to stay open. A size of zero maps nothing.
class Mapping {
 public:
  enum class Access { kRead, kReadWrite };

  static absl::StatusOr<Mapping> Shared(int fd, uint64_t size, Access access);
  // As Shared, for reading and writing, in huge pages where the kernel can make them. A device
  // reaches those faster. It commits the memory.
  static absl::StatusOr<Mapping> SharedInHugePages(int fd, uint64_t size);
  // Private pages that start as zeros.
  static absl::StatusOr<Mapping> Anonymous(uint64_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  static absl::StatusOr<Mapping> Map(int fd, uint64_t size, int protection, int flags);

  std::span<std::byte> bytes_;
};

// open(2) with O_CLOEXEC. New files get mode 0666 less the umask.
absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path, int flags);

// Zeroed shared memory, sealed against resizing.
absl::StatusOr<UniqueFd> CreateSharedMemory(const char* label, uint64_t size);

absl::StatusOr<uint64_t> FileSize(int fd);

absl::Status WriteAll(int fd, std::span<const std::byte> bytes);

// Fails if the file ends first. Ignores the file position.
absl::Status ReadAt(int fd, uint64_t offset, std::span<std::byte> bytes);

// Fails if the file holds more than `max_size` bytes.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, uint64_t max_size);

// After a crash `path` holds its old contents or the new ones. The file in progress is named
// ".partial-*", beside `path`.
absl::Status WriteFileAtomically(const std::filesystem::path& path, std::string_view contents);

// Makes the renames and removals in a directory durable.
absl::Status SyncDirectory(const std::filesystem::path& path);

// The directory that holds the running program.
std::filesystem::path ProgramDirectory();

}  // namespace shunter
