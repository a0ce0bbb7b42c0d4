#include "server/worker/buffer.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/worker/vulkan_driver.h"

namespace shunter::worker {
namespace {

absl::StatusOr<Mapping> MapForDevice(const hal::Device& device, int fd, uint64_t size) {
  if (device.info().capabilities.shares_host_memory) {
    return Mapping::Shared(fd, size, Mapping::Access::kReadWrite);
  }
  // The device will pin every page, though the memfd may have none yet.
  const uint64_t limit = sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);
  if (size <= limit) return Mapping::SharedInHugePages(fd, size);
  return absl::ResourceExhaustedError(absl::StrCat("cannot pin ", FormatBytes(size),
                                                   "; the limit is half the host's memory, ",
                                                   FormatBytes(limit)));
}

void Describe(const hal::DeviceInfo& device, const hal::SharedMemory& shared,
              local::v1::Memory& description) {
  using local::v1::Memory;
  description.set_size(shared.mapped_size);
  if (shared.kind != hal::FdKind::kVulkan) {
    description.set_kind(shared.kind == hal::FdKind::kHost ? Memory::HOST : Memory::CUDA);
    return;
  }
  description.set_kind(Memory::VULKAN);
  local::v1::VulkanAllocation& allocation = *description.mutable_vulkan();
  allocation.set_memory_type(shared.memory_type);
  allocation.mutable_driver()->set_device_uuid(device.uuid);
  allocation.mutable_driver()->set_driver_uuid(device.driver_uuid);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Buffer>> Buffer::Create(hal::Device& device,
                                                       const internal::CreateBuffer& request,
                                                       int fd) {
  using local::v1::Memory;
  auto buffer = std::make_unique<Buffer>();
  buffer->description.set_device_uuid(device.info().uuid);
  buffer->description.set_kind(request.imported());
  buffer->description.set_size(request.size());
  if (request.restored()) {
    ASSIGN_OR_RETURN(buffer->restored, device.Reserve(request.size()));
  }
  if (!request.ipc_handle().empty()) {
    ASSIGN_OR_RETURN(buffer->memory, device.ImportIpcHandle(request.ipc_handle(), request.size()));
  } else if (request.imported() == Memory::HOST) {
    ASSIGN_OR_RETURN(buffer->mapping, MapForDevice(device, fd, request.size()));
    ASSIGN_OR_RETURN(buffer->memory, device.ImportHost(buffer->mapping.bytes()));
    buffer->staging = request.staging();
    if (buffer->staging && !device.info().capabilities.shares_host_memory) {
      ASSIGN_OR_RETURN(buffer->mirror, device.Allocate(request.size()));
    }
  } else if (request.imported() == Memory::VULKAN) {
    RETURN_IF_ERROR(CheckSameDriver(device.info(), request.vulkan().driver()));
    ASSIGN_OR_RETURN(buffer->memory,
                     device.ImportVulkanFd(fd, request.size(), request.vulkan().memory_type()));
    *buffer->description.mutable_vulkan() = request.vulkan();
  } else {
    const hal::FdKind kind = request.peer() ? hal::FdKind::kCudaPeer : hal::FdKind::kCuda;
    ASSIGN_OR_RETURN(hal::SharedMemory shared, request.imported() == Memory::CUDA
                                                   ? device.ImportFd(kind, fd, request.size())
                                                   : device.AllocateShared(request.size()));
    Describe(device.info(), shared, buffer->description);
    buffer->memory = std::move(shared.memory);
    buffer->fd = std::move(shared.fd);
  }
  return buffer;
}

}  // namespace shunter::worker
