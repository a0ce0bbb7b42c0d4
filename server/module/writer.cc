#include "server/module/writer.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/file.h"
#include "base/status.h"
#include "server/module/container.h"
#include "server/module/invalid.h"
#include "server/module/verifier.h"

namespace shunter::module {
namespace {

using Bytes = std::span<const std::byte>;

struct ByContents {
  bool operator()(Bytes a, Bytes b) const {
    if (a.size() != b.size()) return a.size() < b.size();
    return a.data() != b.data() && std::memcmp(a.data(), b.data(), a.size()) < 0;
  }
};

struct DataSection {
  std::map<Bytes, uint64_t, ByContents> offsets;
  uint64_t size = 0;
};

absl::Status Place(const Files& files, v1::Data& data, DataSection& section) {
  const auto file = files.find(data.file());
  if (file == files.end()) return Invalid("there are no bytes for the file ", Quote(data.file()));
  const Bytes bytes = file->second;
  data.Clear();
  if (bytes.empty()) return absl::OkStatus();
  const auto [place, added] = section.offsets.emplace(bytes, RoundUp(section.size, kDataAlignment));
  if (added) section.size = place->second + bytes.size();
  data.set_offset(place->second);
  data.set_size(bytes.size());
  return absl::OkStatus();
}

// Leaves long runs of zeros as holes, so the file must already have its full size.
absl::Status WriteAt(int fd, uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const Bytes block = bytes.first(std::min<size_t>(bytes.size(), 1 << 20));
    if (block.front() != std::byte{0} ||
        std::memcmp(block.data(), block.data() + 1, block.size() - 1) != 0) {
      if (lseek(fd, static_cast<off_t>(offset), SEEK_SET) < 0)
        return SystemError("cannot seek", errno);
      RETURN_IF_ERROR(WriteAll(fd, block));
    }
    offset += block.size();
    bytes = bytes.subspan(block.size());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Module>> WriteModule(v1::Manifest manifest, const Files& files,
                                                          int fd) {
  RETURN_IF_ERROR(VerifyManifest(manifest));
  DataSection section;
  for (v1::Kernel& kernel : *manifest.mutable_kernels()) {
    for (v1::Code& code : *kernel.mutable_code()) {
      RETURN_IF_ERROR(Place(files, *code.mutable_data(), section));
    }
  }
  for (v1::Weight& weight : *manifest.mutable_weights()) {
    RETURN_IF_ERROR(Place(files, *weight.mutable_data(), section));
  }

  // A manifest has no map fields, so it has one serialisation.
  const std::string serialised = manifest.SerializeAsString();
  Header header = {.manifest_size = serialised.size()};
  header.file_size = header.data_offset() + section.size;
  if (ftruncate(fd, static_cast<off_t>(header.file_size)) != 0) {
    const int error = errno;
    return SystemError("cannot write " + FormatBytes(header.file_size), error);
  }
  const Bytes header_bytes = std::as_bytes(std::span(&header, 1));
  RETURN_IF_ERROR(WriteAt(fd, 0, header_bytes));
  RETURN_IF_ERROR(WriteAt(fd, sizeof header, std::as_bytes(std::span(serialised))));
  for (const auto& [bytes, offset] : section.offsets) {
    RETURN_IF_ERROR(WriteAt(fd, header.data_offset() + offset, bytes));
  }
  ASSIGN_OR_RETURN(header.checksum, ComputeChecksum(fd, header.file_size));
  RETURN_IF_ERROR(WriteAt(fd, 0, header_bytes));
  return Module::Open(fd, Module::Checksum::kTrust);
}

}  // namespace shunter::module
