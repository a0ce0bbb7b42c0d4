#include "server/module/container.h"

#include <openssl/evp.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "base/file.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

absl::Status ReadAt(int fd, uint64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t size = pread(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) return SystemError("cannot read the module", errno);
    if (size == 0) return Invalid("the module was truncated while it was being read");
    offset += size;
    bytes = bytes.subspan(size);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Header> ReadHeader(int fd) {
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(fd));
  if (size == 0) return Invalid("not a module: the file is empty");
  // A short file leaves the rest of the expected magic in place, so only its own bytes are judged.
  Header header;
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&header, 1));
  RETURN_IF_ERROR(ReadAt(fd, 0, bytes.first(std::min<uint64_t>(size, sizeof header))));
  if (header.magic != Header().magic) {
    return Invalid("not a module: it starts with ",
                   Quote({header.magic.data(), std::min<uint64_t>(size, header.magic.size())}),
                   " in place of the magic number; `shunter pack` and `shunter compile` make "
                   "modules");
  }
  if (size < sizeof header) {
    return Invalid("the module is truncated: it has ", size, " bytes, and the header alone takes ",
                   sizeof header);
  }
  if (header.version != kFormatVersion) {
    return Invalid("the module has format version ", header.version,
                   "; this release reads version ", kFormatVersion);
  }
  if (header.reserved != 0) return Invalid("the module is corrupt: bytes 12 to 15 are not zero");
  if (header.file_size != size) {
    return Invalid("the module is ", size < header.file_size ? "truncated" : "corrupt", ": it has ",
                   size, " bytes, and its header says ", header.file_size);
  }
  if (size > kMaxBytes) return Invalid("the module has ", size, " bytes; the limit is ", kMaxBytes);
  if (header.manifest_size > kMaxManifestSize) {
    return Invalid("the manifest has ", header.manifest_size, " bytes; the limit is ",
                   kMaxManifestSize);
  }
  if (header.data_offset() > size) {
    return Invalid("the module is corrupt: a manifest of ", header.manifest_size,
                   " bytes does not fit in a file of ", size);
  }
  return header;
}

absl::StatusOr<Digest> ComputeChecksum(int fd, uint64_t file_size) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                     &EVP_MD_CTX_free);
  bool ok = hash != nullptr && EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr) == 1;
  // Reading, unlike a mapping, turns a disk error into a status and keeps the resident size small.
  std::vector<std::byte> buffer(std::min<uint64_t>(file_size, 256 << 10));
  const auto add = [&](uint64_t begin, uint64_t end) {
    for (; ok && begin < end; begin += buffer.size()) {
      const auto block = std::span(buffer).first(std::min<uint64_t>(buffer.size(), end - begin));
      RETURN_IF_ERROR(ReadAt(fd, begin, block));
      ok = EVP_DigestUpdate(hash.get(), block.data(), block.size()) == 1;
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(add(0, offsetof(Header, checksum)));
  RETURN_IF_ERROR(add(sizeof(Header), file_size));
  Digest digest;
  if (!ok || EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr) != 1) {
    return absl::InternalError("OpenSSL cannot compute SHA-256");
  }
  return digest;
}

}  // namespace shunter::module
