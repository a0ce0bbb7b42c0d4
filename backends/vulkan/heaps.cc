#include "backends/vulkan/heaps.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/lent_fd.h"

namespace shunter::vulkan {
namespace {

constexpr VkMemoryPropertyFlags kDeviceLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
// Every device has such a type for buffers.
constexpr VkMemoryPropertyFlags kCoherent =
    VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
// The host reads other memory very slowly.
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr auto kHostPages = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
constexpr VkExternalMemoryBufferCreateInfo kOpaqueBuffer = {
    .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kOpaqueMemory};
// Exported sizes are multiples of this, which leaves room for an importer's buffer to be padded.
constexpr uint64_t kExportStep = 4096;

}  // namespace

uint64_t Heaps::device_bytes() const {
  const VkPhysicalDeviceMemoryProperties& memory = context_.card().memory;
  const uint32_t type = ChooseType(UINT32_MAX, kDeviceLocal, 0).value_or(0);
  return memory.memoryHeaps[memory.memoryTypes[type].heapIndex].size;
}

absl::Status Heaps::CheckSize(uint64_t size) const {
  const uint64_t limit = context_.card().most_allocation_bytes;
  // No heap is as large as the second, and it can be rounded up without overflow.
  if (size <= limit && size <= INT64_MAX) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(size),
                                                   ": the limit of one allocation is ",
                                                   FormatBytes(std::min(limit, device_bytes()))));
}

absl::StatusOr<std::shared_ptr<Block>> Heaps::Allocate(Place place, uint64_t size) {
  RETURN_IF_ERROR(CheckSize(size));
  auto block = std::make_shared<Block>();
  ASSIGN_OR_RETURN(const VkMemoryRequirements needs, CreateBuffer(size, nullptr, *block));
  const bool mapped = place == Place::kHost || context_.card().unified;
  ASSIGN_OR_RETURN(const uint32_t type, mapped
                                            ? ChooseType(needs.memoryTypeBits, kCoherent, kCached)
                                            : ChooseType(needs.memoryTypeBits, kDeviceLocal, 0));
  RETURN_IF_ERROR(Back(type, needs.size, nullptr, *block));
  if (!mapped) return block;
  void* address = nullptr;
  RETURN_IF_ERROR(context_.Check(context_.api().vkMapMemory(context_.device(), block->memory.get(),
                                                            0, VK_WHOLE_SIZE, 0, &address),
                                 "map memory"));
  block->mapped = static_cast<std::byte*>(address);
  return block;
}

absl::StatusOr<std::shared_ptr<Block>> Heaps::Import(std::span<std::byte> bytes) {
  // A mapping reaches to the end of its last page, and no further.
  const uint64_t size = RoundUp(bytes.size(), sysconf(_SC_PAGESIZE));
  const uint64_t alignment = context_.card().import_alignment;
  if (alignment == 0 || size % alignment != 0 ||
      reinterpret_cast<uintptr_t>(bytes.data()) % alignment != 0) {
    return absl::FailedPreconditionError("the driver cannot import these pages");
  }
  RETURN_IF_ERROR(CheckSize(size));
  VkMemoryHostPointerPropertiesEXT pages = {VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  RETURN_IF_ERROR(context_.Check(context_.api().vkGetMemoryHostPointerPropertiesEXT(
                                     context_.device(), kHostPages, bytes.data(), &pages),
                                 "import host memory"));
  auto block = std::make_shared<Block>();
  const VkExternalMemoryBufferCreateInfo external = {
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = kHostPages};
  ASSIGN_OR_RETURN(const VkMemoryRequirements needs, CreateBuffer(size, &external, *block));
  if (needs.size > size) return absl::FailedPreconditionError("the driver would pad these pages");
  ASSIGN_OR_RETURN(const uint32_t type,
                   ChooseType(needs.memoryTypeBits & pages.memoryTypeBits, kCoherent, kCached));
  const VkImportMemoryHostPointerInfoEXT import = {
      .sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
      .handleType = kHostPages,
      .pHostPointer = bytes.data()};
  RETURN_IF_ERROR(Back(type, size, &import, *block));
  block->mapped = bytes.data();
  return block;
}

absl::StatusOr<std::shared_ptr<Block>> Heaps::AllocateExportable(uint64_t size) {
  RETURN_IF_ERROR(CheckSize(size));
  auto block = std::make_shared<Block>();
  VkMemoryRequirements needs = {.size = RoundUp(size, kExportStep)};
  // Padding that the buffer did not cover could not be zeroed, and the fd would expose it.
  for (int tries = 0; tries < 2 && (tries == 0 || needs.size != size); ++tries) {
    size = needs.size;
    RETURN_IF_ERROR(CheckSize(size));
    ASSIGN_OR_RETURN(needs, CreateBuffer(size, &kOpaqueBuffer, *block));
  }
  if (needs.size != size) return absl::InternalError("the driver pads a buffer of every size");
  ASSIGN_OR_RETURN(const uint32_t type, ChooseType(needs.memoryTypeBits, kDeviceLocal, 0));
  const VkExportMemoryAllocateInfo exported = {
      .sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, .handleTypes = kOpaqueMemory};
  RETURN_IF_ERROR(Back(type, size, &exported, *block));
  return block;
}

absl::StatusOr<UniqueFd> Heaps::Export(const Block& block) {
  const VkMemoryGetFdInfoKHR info = {.sType = VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR,
                                     .memory = block.memory.get(),
                                     .handleType = kOpaqueMemory};
  int fd = -1;
  RETURN_IF_ERROR(context_.Check(context_.api().vkGetMemoryFdKHR(context_.device(), &info, &fd),
                                 "export memory"));
  if (fd < 0) return absl::ResourceExhaustedError("cannot export memory: too many files are open");
  return UniqueFd(fd);
}

absl::StatusOr<std::shared_ptr<Block>> Heaps::Import(int fd, uint64_t size, uint32_t type) {
  RETURN_IF_ERROR(CheckSize(size));
  auto block = std::make_shared<Block>();
  ASSIGN_OR_RETURN(const VkMemoryRequirements needs, CreateBuffer(size, &kOpaqueBuffer, *block));
  if (type >= VK_MAX_MEMORY_TYPES || !ChooseType(needs.memoryTypeBits & 1U << type, 0, 0).ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("memory of type ", type, " cannot hold a storage buffer"));
  }
  if (needs.size > size) {
    return absl::InvalidArgumentError(absl::StrCat("the allocation has ", size,
                                                   " bytes, and a buffer over it needs ",
                                                   needs.size, "; allocate that many"));
  }
  const absl::Status status = LendFd(fd, [&](int lent) {
    const VkImportMemoryFdInfoKHR import = {.sType = VK_STRUCTURE_TYPE_IMPORT_MEMORY_FD_INFO_KHR,
                                            .handleType = kOpaqueMemory,
                                            .fd = lent};
    return Reserve(type, size, &import, *block);
  });
  RETURN_IF_ERROR(WithContext(status, "importing the fd"));
  RETURN_IF_ERROR(Bind(*block));
  return block;
}

absl::StatusOr<uint32_t> Heaps::ChooseType(uint32_t allowed, VkMemoryPropertyFlags needed,
                                           VkMemoryPropertyFlags wanted) const {
  // Any other property needs a feature that is not enabled.
  constexpr VkMemoryPropertyFlags kPlain = kDeviceLocal | kCoherent | kCached;
  const VkPhysicalDeviceMemoryProperties& memory = context_.card().memory;
  for (const VkMemoryPropertyFlags sought : {needed | wanted, needed}) {
    for (uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      const VkMemoryPropertyFlags flags = memory.memoryTypes[type].propertyFlags;
      if ((allowed >> type & 1) && (flags & sought) == sought && (flags & ~kPlain) == 0)
        return type;
    }
  }
  return absl::FailedPreconditionError("the device has no suitable type of memory");
}

absl::StatusOr<VkMemoryRequirements> Heaps::CreateBuffer(uint64_t size, const void* next,
                                                         Block& block) {
  const Api& api = context_.api();
  const std::vector<uint32_t>& families = context_.families();
  const VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .pNext = next,
      .size = size,
      // Scratch, which holds the grids of indirect dispatches, is never external.
      .usage = next == nullptr ? kBufferUsage | VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT : kBufferUsage,
      .sharingMode = families.size() > 1 ? VK_SHARING_MODE_CONCURRENT : VK_SHARING_MODE_EXCLUSIVE,
      .queueFamilyIndexCount = static_cast<uint32_t>(families.size()),
      .pQueueFamilyIndices = families.data()};
  ASSIGN_OR_RETURN(block.buffer, context_.Create(api.vkCreateBuffer, api.vkDestroyBuffer, info,
                                                 "create a buffer"));
  VkMemoryRequirements needs;
  api.vkGetBufferMemoryRequirements(context_.device(), block.buffer.get(), &needs);
  return needs;
}

absl::Status Heaps::Back(uint32_t type, uint64_t size, const void* next, Block& block) {
  RETURN_IF_ERROR(Reserve(type, size, next, block));
  return Bind(block);
}

absl::Status Heaps::Reserve(uint32_t type, uint64_t size, const void* next, Block& block) {
  const Api& api = context_.api();
  ASSIGN_OR_RETURN(block.claim, Claim(context_.card().memory.memoryTypes[type].heapIndex, size));
  const VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, next, size, type};
  ASSIGN_OR_RETURN(block.memory, context_.Create(api.vkAllocateMemory, api.vkFreeMemory, info,
                                                 ("allocate " + FormatBytes(size)).c_str()));
  block.size = size;
  block.type = type;
  return absl::OkStatus();
}

absl::Status Heaps::Bind(const Block& block) {
  return context_.Check(context_.api().vkBindBufferMemory(context_.device(), block.buffer.get(),
                                                          block.memory.get(), 0),
                        "bind memory");
}

absl::StatusOr<std::shared_ptr<void>> Heaps::Claim(uint32_t heap, uint64_t size) {
  const uint64_t capacity = context_.card().memory.memoryHeaps[heap].size;
  const std::lock_guard lock(mutex_);
  if (size > capacity - used_[heap]) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "cannot allocate ", FormatBytes(size), ": ", FormatBytes(capacity - used_[heap]),
        " of the heap's ", FormatBytes(capacity), " is free"));
  }
  if (blocks_ == context_.card().properties.limits.maxMemoryAllocationCount) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the driver has its limit of ", blocks_, " allocations"));
  }
  used_[heap] += size;
  ++blocks_;
  return std::shared_ptr<void>(nullptr, [this, heap, size](void*) {
    const std::lock_guard lock(mutex_);
    used_[heap] -= size;
    --blocks_;
  });
}

}  // namespace shunter::vulkan
