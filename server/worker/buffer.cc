#include "server/worker/buffer.h"

#include "base/status.h"

namespace shunter::worker {

absl::StatusOr<std::unique_ptr<Buffer>> Buffer::Allocate(hal::Device& device, uint64_t size) {
  auto buffer = std::make_unique<Buffer>();
  ASSIGN_OR_RETURN(buffer->memory, device.Allocate(size));
  return buffer;
}

absl::StatusOr<std::unique_ptr<Buffer>> Buffer::Stage(hal::Device& device, int memfd) {
  auto buffer = std::make_unique<Buffer>();
  ASSIGN_OR_RETURN(const uint64_t size, FileSize(memfd));
  ASSIGN_OR_RETURN(buffer->mapping, Mapping::Shared(memfd, size, Mapping::Access::kReadWrite));
  ASSIGN_OR_RETURN(buffer->memory, device.ImportHost(buffer->mapping.bytes()));
  if (!device.info().capabilities.shares_host_memory) {
    ASSIGN_OR_RETURN(buffer->mirror, device.Allocate(size));
  }
  return buffer;
}

}  // namespace shunter::worker
