// Buffers that both the daemon and a Vulkan application reach.
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/lent_fd.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/vulkan/application.h"

namespace shunter::client {

struct internal::BoundBuffer {
  Buffer buffer;
  // Empty unless it is host memory.
  Mapping pages;
  Owned<VkDeviceMemory> memory;
  Owned<VkBuffer> handle;
};

namespace {

using internal::Application;
using internal::BoundBuffer;
using internal::FromVulkan;

constexpr auto kOpaqueMemory = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT;
constexpr auto kHostPages = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;

template <typename... Parts>
absl::Status OutOfReach(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

absl::Status CheckRequest(uint64_t size, VkBufferUsageFlags usage) {
  if (size == 0) return absl::InvalidArgumentError("a VkBuffer cannot be empty");
  if (usage == 0) return absl::InvalidArgumentError("a VkBuffer needs a usage");
  if ((usage & VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError("a shared buffer has no device address");
}

// Makes `bound.handle`, for an allocation of `size` bytes. Returns the memory types that it allows.
absl::StatusOr<uint32_t> CreateHandle(const Application& application,
                                      VkExternalMemoryHandleTypeFlagBits kind,
                                      VkBufferUsageFlags usage, uint64_t size, BoundBuffer& bound) {
  const VkPhysicalDeviceExternalBufferInfo question = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_BUFFER_INFO,
      .usage = usage,
      .handleType = kind};
  VkExternalBufferProperties answer = {VK_STRUCTURE_TYPE_EXTERNAL_BUFFER_PROPERTIES};
  application.vkGetPhysicalDeviceExternalBufferProperties(application.physical_device, &question,
                                                          &answer);
  const VkExternalMemoryFeatureFlags features =
      answer.externalMemoryProperties.externalMemoryFeatures;
  if ((features & VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT) == 0 ||
      (features & VK_EXTERNAL_MEMORY_FEATURE_DEDICATED_ONLY_BIT) != 0) {
    return OutOfReach("the application's driver imports no such memory for a buffer of usage 0x",
                      absl::Hex(usage));
  }
  const VkExternalMemoryBufferCreateInfo external = {
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kind};
  const VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                   .pNext = &external,
                                   .size = bound.buffer.size(),
                                   .usage = usage};
  VkBuffer handle = nullptr;
  RETURN_IF_ERROR(FromVulkan(
      application.vkCreateBuffer(application.device, &info, nullptr, &handle), "create a buffer"));
  bound.handle = application.Own(handle, application.vkDestroyBuffer);
  VkMemoryRequirements needs;
  application.vkGetBufferMemoryRequirements(application.device, handle, &needs);
  if (needs.size <= size) return needs.memoryTypeBits;
  return OutOfReach("the application's buffer needs ", needs.size, " bytes, and the memory has ",
                    size);
}

absl::StatusOr<uint32_t> ChooseType(const Application& application, uint32_t allowed,
                                    VkMemoryPropertyFlags needed) {
  VkPhysicalDeviceMemoryProperties memory;
  application.vkGetPhysicalDeviceMemoryProperties(application.physical_device, &memory);
  for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
    if ((allowed >> type & 1) && (memory.memoryTypes[type].propertyFlags & needed) == needed) {
      return type;
    }
  }
  return OutOfReach("a buffer of that usage cannot be bound to this type of memory");
}

absl::Status Allocate(const Application& application, const void* import, uint64_t size,
                      uint32_t type, BoundBuffer& bound) {
  const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, import, size, type};
  VkDeviceMemory memory = nullptr;
  RETURN_IF_ERROR(
      FromVulkan(application.vkAllocateMemory(application.device, &info, nullptr, &memory),
                 "import the memory"));
  bound.memory = application.Own(memory, application.vkFreeMemory);
  return absl::OkStatus();
}

absl::Status ImportPages(const Application& application, const ExportedMemory& exported,
                         VkBufferUsageFlags usage, BoundBuffer& bound) {
  if (application.host_alignment == 0) {
    return OutOfReach("it is host memory, and the application has not enabled ",
                      VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  }
  const uint64_t page = sysconf(_SC_PAGESIZE);
  if (application.host_alignment > page) {
    return OutOfReach("the application's driver imports host memory in pieces of ",
                      application.host_alignment, " bytes, and a page has ", page);
  }
  // A mapping reaches to the end of its last page.
  const uint64_t size = (exported.size + page - 1) / page * page;
  ASSIGN_OR_RETURN(bound.pages,
                   Mapping::Shared(exported.fd, exported.size, Mapping::Access::kReadWrite));
  const VkImportMemoryHostPointerInfoEXT import = {
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kHostPages,
      .pHostPointer = bound.pages.bytes().data()};
  VkMemoryHostPointerPropertiesEXT pages = {VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  RETURN_IF_ERROR(FromVulkan(application.vkGetMemoryHostPointerPropertiesEXT(
                                 application.device, kHostPages, import.pHostPointer, &pages),
                             "import host memory"));
  ASSIGN_OR_RETURN(const uint32_t allowed,
                   CreateHandle(application, kHostPages, usage, size, bound));
  ASSIGN_OR_RETURN(const uint32_t type, ChooseType(application, allowed & pages.memoryTypeBits,
                                                   VK_MEMORY_PROPERTY_HOST_COHERENT_BIT));
  return Allocate(application, &import, size, type, bound);
}

// NVIDIA's driver takes a CUDA allocation as an opaque fd of device-local memory.
absl::Status ImportOpaque(const Application& application, const ExportedMemory& exported,
                          VkBufferUsageFlags usage, BoundBuffer& bound) {
  const bool cuda = exported.vulkan_driver_uuid.empty();
  if (exported.gpu_uuid != application.driver.device_uuid()) {
    return OutOfReach("it is on ", exported.gpu_uuid, ", and the application is on ",
                      application.driver.device_uuid());
  }
  if (!cuda && exported.vulkan_driver_uuid != application.driver.driver_uuid()) {
    return OutOfReach(
        "the application and the daemon have different Vulkan drivers, or versions of one");
  }
  if (application.vkGetMemoryFdKHR == nullptr) {
    return OutOfReach("the application has not enabled ", VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
  }
  ASSIGN_OR_RETURN(uint32_t allowed,
                   CreateHandle(application, kOpaqueMemory, usage, exported.size, bound));
  if (!cuda) allowed &= 1U << exported.vulkan_memory_type % VK_MAX_MEMORY_TYPES;
  ASSIGN_OR_RETURN(const uint32_t type, ChooseType(application, allowed,
                                                   cuda ? VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT : 0));
  return LendFd(exported.fd, [&](int lent) {
    const VkImportMemoryFdInfoKHR import = {.sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR,
                                            .handleType = kOpaqueMemory,
                                            .fd = lent};
    return Allocate(application, &import, exported.size, type, bound);
  });
}

}  // namespace

const Buffer& VulkanBuffer::buffer() const { return bound_->buffer; }

VkBuffer VulkanBuffer::handle() const { return bound_->handle.get(); }

bool VulkanBuffer::in_host_memory() const { return !bound_->pages.bytes().empty(); }

absl::StatusOr<VulkanBuffer> Vulkan::ExportBuffer(const Buffer& buffer, VkBufferUsageFlags usage,
                                                  const Patience& patience) const {
  RETURN_IF_ERROR(CheckRequest(buffer.size(), usage));
  ASSIGN_OR_RETURN(const ExportedMemory exported, buffer.Export(patience));
  const UniqueFd fd(exported.fd);
  const Application& application = *application_;
  auto bound = internal::ShareUnlessForked(std::make_unique<BoundBuffer>(BoundBuffer{buffer}));
  const auto import = exported.gpu_uuid.empty() ? ImportPages : ImportOpaque;
  RETURN_IF_ERROR(
      WithContext(import(application, exported, usage, *bound), "a buffer on " + buffer.device()));
  RETURN_IF_ERROR(FromVulkan(application.vkBindBufferMemory(application.device, bound->handle.get(),
                                                            bound->memory.get(), 0),
                             "bind the memory"));
  return VulkanBuffer(std::move(bound));
}

absl::StatusOr<VulkanBuffer> Vulkan::CreateBuffer(const std::string& device, uint64_t size,
                                                  VkBufferUsageFlags usage,
                                                  const Patience& patience) const {
  RETURN_IF_ERROR(CheckRequest(size, usage));
  ASSIGN_OR_RETURN(const Buffer own, application_->client.CreateBuffer(device, size, patience));
  const absl::StatusOr<VulkanBuffer> direct = ExportBuffer(own, usage, patience);
  if (!absl::IsFailedPrecondition(direct.status())) return direct;
  ASSIGN_OR_RETURN(const Buffer host,
                   application_->client.CreateHostBuffer(device, size, patience));
  const absl::StatusOr<VulkanBuffer> bridged = ExportBuffer(host, usage, patience);
  if (bridged.ok() || bridged.status() == direct.status()) return bridged;
  return WithContext(bridged.status(),
                     absl::StrCat(direct.status().message(), "; as a host buffer"));
}

absl::StatusOr<Buffer> Vulkan::ImportMemory(const std::string& device, VkDeviceMemory memory,
                                            VkDeviceSize size, uint32_t memory_type,
                                            const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  const Application& application = *application_;
  if (memory == nullptr) return absl::InvalidArgumentError("the VkDeviceMemory is null");
  if (application.vkGetMemoryFdKHR == nullptr) {
    return OutOfReach("the application has not enabled ", VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
  }
  const VkMemoryGetFdInfoKHR info = {.sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR,
                                     .memory = memory,
                                     .handleType = kOpaqueMemory};
  int number = -1;
  RETURN_IF_ERROR(FromVulkan(application.vkGetMemoryFdKHR(application.device, &info, &number),
                             "export the memory"));
  const UniqueFd fd(number);
  if (!fd.valid()) return OutOfReach("the application's driver gave no fd for the memory");
  local::v1::ImportBuffer import;
  import.set_device(device);
  import.set_size(size);
  import.mutable_vulkan()->set_memory_type(memory_type);
  *import.mutable_vulkan()->mutable_driver() = application.driver;
  const auto& connection = internal::Access::Of(application.client);
  ASSIGN_OR_RETURN(const uint64_t handle, connection->ImportBuffer(import, fd.get(), patience));
  return internal::Access::Make<Buffer>(
      std::make_shared<internal::Resource>(connection, handle, device, size));
}

}  // namespace shunter::client
