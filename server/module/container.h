// The bytes around a manifest. All numbers are little-endian.
//
//    0  magic
//    8  u32 format version
//   12  u32 zero
//   16  u64 manifest size
//   24  u64 file size
//   32  SHA-256 of bytes 0 to 31 and 64 onwards
//   64  the manifest, then zeros up to a multiple of 4096, then the data section
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "absl/status/statusor.h"

namespace shunter::module {

inline constexpr uint32_t kFormatVersion = 1;
inline constexpr uint64_t kDataSectionAlignment = 4096;
inline constexpr uint64_t kDataAlignment = 256;

constexpr uint64_t RoundUp(uint64_t value, uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

using Digest = std::array<unsigned char, 32>;

struct Header {
  std::array<char, 8> magic = {'\x89', 'S', 'H', 'U', 'N', 'T', '\r', '\n'};
  uint32_t version = kFormatVersion;
  uint32_t reserved = 0;
  uint64_t manifest_size = 0;
  uint64_t file_size = 0;
  Digest checksum = {};

  uint64_t data_offset() const {
    return RoundUp(sizeof(Header) + manifest_size, kDataSectionAlignment);
  }
};
static_assert(sizeof(Header) == 64 && std::endian::native == std::endian::little);

// Checks everything in the header but the checksum against the file.
absl::StatusOr<Header> ReadHeader(int fd);

// What the checksum of the file's first `file_size` bytes should be. Ignores the file position.
absl::StatusOr<Digest> ComputeChecksum(int fd, uint64_t file_size);

}  // namespace shunter::module
