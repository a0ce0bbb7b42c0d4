// A Vulkan driver that passes work to lavapipe, and describes itself as a discrete card: three
// queue families, memory that the host cannot map, and no import of host pages. The validation
// layer holds the backend to that description. Its queues overtake each other wherever semaphores
// allow. It shares memory and timeline semaphores as opaque fds, and exportable memory starts
// dirty.
//
// $STAND_IN_VULKAN lists variants. With "imports" it takes host pages. With "bare" it has
// Vulkan 1.2 and no f64, 16-bit storage, null descriptors or opaque fds. With "pads" a buffer takes
// a multiple of 64 KiB. With "application" its queues hold nothing back. A dispatch of depth 13
// loses the device, which with "resets" only a wait reports.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vk_icd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "mirrored_semaphore.h"

namespace {

constexpr VkQueueFlags kCompute = VK_QUEUE_COMPUTE_BIT | VK_QUEUE_TRANSFER_BIT;
constexpr std::array<VkQueueFamilyProperties, 3> kFamilies = {
    {{kCompute | VK_QUEUE_GRAPHICS_BIT, 16, 64},
     {VK_QUEUE_TRANSFER_BIT, 2, 64},
     {kCompute, 8, 40}}};

constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kVisible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT;
constexpr VkMemoryPropertyFlags kCoherent = kVisible | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
constexpr VkMemoryPropertyFlags kCached = kVisible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
// The last heap is too small for a slab.
constexpr VkPhysicalDeviceMemoryProperties kMemory = {6,
                                                      {{0, 1},
                                                       {kLocal, 0},
                                                       {kCached, 1},
                                                       {kCoherent, 1},
                                                       {kCoherent | kCached, 1},
                                                       {kLocal | kCoherent, 2}},
                                                      3,
                                                      {{1 << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
                                                       {1 << 30},
                                                       {1 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
constexpr uint32_t kImportedType = 4;
constexpr uint32_t kFatalDepth = 13;
constexpr int kDirt = 0xA5;
constexpr std::string_view kSemaphoreFds = VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME;

struct Submission {
  std::vector<VkSemaphore> waits;
  std::vector<uint64_t> values;
  std::vector<VkPipelineStageFlags> stages;
  std::vector<VkCommandBuffer> commands;
  VkSemaphore signal = nullptr;
  uint64_t value = 0;
  uint64_t arrival = 0;
};

struct Queue {
  uintptr_t loader_data = ICD_LOADER_MAGIC;
  std::deque<Submission> held;
};

// A driver's calls carry no context, and a worker opens one device.
void* const lavapipe = dlopen("libvulkan_lvp.so", RTLD_NOW | RTLD_NODELETE);
std::map<std::string_view, PFN_vkVoidFunction> originals;
std::mutex mutex;
VkQueue real_queue = nullptr;
std::map<std::pair<uint32_t, uint32_t>, Queue> queues;
std::map<VkSemaphore, uint64_t> promised;
uint64_t arrivals = 0;
std::atomic<bool> lost = false;
bool semaphore_fds_enabled = false;
std::map<VkSemaphore, std::shared_ptr<MirroredSemaphore>> mirrors;

#define REAL(name) reinterpret_cast<PFN_##name>(originals.at(#name))

bool Is(std::string_view variant) {
  const char* chosen = std::getenv("STAND_IN_VULKAN");
  return chosen != nullptr && std::string_view(chosen).find(variant) != std::string_view::npos;
}

// The structure of that type in a chain, or null.
template <typename Part>
Part* Find(const void* chain, VkStructureType type) {
  auto* part = static_cast<VkBaseOutStructure*>(const_cast<void*>(chain));
  while (part != nullptr && part->sType != type) part = part->pNext;
  return reinterpret_cast<Part*>(part);
}

VkResult ListExtensions(VkPhysicalDevice device, const char* layer, uint32_t* count,
                        VkExtensionProperties* extensions) {
  std::vector<VkExtensionProperties> all(1024);
  uint32_t real_count = all.size();
  REAL(vkEnumerateDeviceExtensionProperties)(device, layer, &real_count, all.data());
  all.resize(real_count);
  std::erase_if(all, [](const VkExtensionProperties& one) {
    return one.extensionName == kSemaphoreFds ||
           (Is("bare") &&
            std::string_view(one.extensionName) == VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME);
  });
  if (!Is("bare")) {
    all.push_back({VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME, 1});
    all.push_back({VK_EXT_PCI_BUS_INFO_EXTENSION_NAME, 2});
  }
  *count = extensions ? std::min<uint32_t>(*count, all.size()) : all.size();
  if (extensions) std::copy_n(all.begin(), *count, extensions);
  return VK_SUCCESS;
}

void GetAllProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties2* all) {
  REAL(vkGetPhysicalDeviceProperties2)(device, all);
  // Its types of memory are not lavapipe's, so it is another driver.
  if (auto* ids = Find<VkPhysicalDeviceIDProperties>(
          all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES)) {
    ids->driverUUID[0] ^= 1;
  }
  if (auto* v11 = Find<VkPhysicalDeviceVulkan11Properties>(
          all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES)) {
    v11->driverUUID[0] ^= 1;
  }
  if (auto* bus = Find<VkPhysicalDevicePCIBusInfoPropertiesEXT>(
          all, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT)) {
    *bus = {bus->sType, bus->pNext, 0xabc, 0xde, 0x1f, 7};
  }
}

void GetSemaphoreProperties(VkPhysicalDevice, const VkPhysicalDeviceExternalSemaphoreInfo* info,
                            VkExternalSemaphoreProperties* found) {
  *found = {found->sType, found->pNext};
  if (Is("bare") || info->handleType != VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT) return;
  found->exportFromImportedHandleTypes = found->compatibleHandleTypes = info->handleType;
  found->externalSemaphoreFeatures =
      VK_EXTERNAL_SEMAPHORE_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_SEMAPHORE_FEATURE_IMPORTABLE_BIT;
}

void GetProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  REAL(vkGetPhysicalDeviceProperties)(device, properties);
  properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (Is("bare")) properties->apiVersion = VK_API_VERSION_1_2;
}

void GetFeatures(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
  if (!Is("bare")) return;
  features->features.shaderFloat64 = VK_FALSE;
  for (auto* part = static_cast<VkBaseOutStructure*>(features->pNext); part; part = part->pNext) {
    if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES) {
      reinterpret_cast<VkPhysicalDeviceVulkan11Features*>(part)->storageBuffer16BitAccess =
          VK_FALSE;
    } else if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT) {
      reinterpret_cast<VkPhysicalDeviceRobustness2FeaturesEXT*>(part)->nullDescriptor = VK_FALSE;
    }
  }
}

void GetFamilies(VkPhysicalDevice, uint32_t* count, VkQueueFamilyProperties* families) {
  *count = families ? std::min<uint32_t>(*count, kFamilies.size()) : kFamilies.size();
  if (families) std::copy_n(kFamilies.begin(), *count, families);
}

void GetMemory(VkPhysicalDevice, VkPhysicalDeviceMemoryProperties* memory) { *memory = kMemory; }

VkResult CreateDevice(VkPhysicalDevice card, const VkDeviceCreateInfo* given,
                      const VkAllocationCallbacks* allocator, VkDevice* device) {
  VkDeviceQueueCreateInfo queue = given->pQueueCreateInfos[0];
  queue.queueFamilyIndex = 0;
  queue.queueCount = 1;
  VkDeviceCreateInfo info = *given;
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queue;
  std::vector<const char*> extensions(
      given->ppEnabledExtensionNames,
      given->ppEnabledExtensionNames + given->enabledExtensionCount);
  semaphore_fds_enabled = std::erase(extensions, kSemaphoreFds) != 0;
  info.enabledExtensionCount = extensions.size();
  info.ppEnabledExtensionNames = extensions.data();
  return REAL(vkCreateDevice)(card, &info, allocator, device);
}

void GetQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue* queue) {
  REAL(vkGetDeviceQueue)(device, 0, 0, &real_queue);
  *queue = reinterpret_cast<VkQueue>(&queues[{family, index}]);
}

VkResult CreatePool(VkDevice device, const VkCommandPoolCreateInfo* given,
                    const VkAllocationCallbacks* allocator, VkCommandPool* pool) {
  VkCommandPoolCreateInfo info = *given;
  info.queueFamilyIndex = 0;
  return REAL(vkCreateCommandPool)(device, &info, allocator, pool);
}

void GetRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements* needs) {
  REAL(vkGetBufferMemoryRequirements)(device, buffer, needs);
  needs->memoryTypeBits = (1 << kMemory.memoryTypeCount) - 1;
  if (Is("pads")) needs->size = (needs->size + 0xFFFF) & ~VkDeviceSize{0xFFFF};
}

VkResult GetHostTypes(VkDevice, VkExternalMemoryHandleTypeFlagBits, const void*,
                      VkMemoryHostPointerPropertiesEXT* properties) {
  properties->memoryTypeBits = 1 << kImportedType;
  return VK_SUCCESS;
}

VkResult Allocate(VkDevice device, const VkMemoryAllocateInfo* given,
                  const VkAllocationCallbacks* allocator, VkDeviceMemory* memory) {
  if (Find<void>(given, VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT) && !Is("imports")) {
    return VK_ERROR_INVALID_EXTERNAL_HANDLE;
  }
  VkMemoryAllocateInfo info = *given;
  info.memoryTypeIndex = 0;
  const VkResult result = REAL(vkAllocateMemory)(device, &info, allocator, memory);
  if (result == VK_SUCCESS && Find<void>(given, VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO)) {
    void* bytes = nullptr;
    const auto map =
        reinterpret_cast<PFN_vkMapMemory>(REAL(vkGetDeviceProcAddr)(device, "vkMapMemory"));
    map(device, *memory, 0, VK_WHOLE_SIZE, 0, &bytes);
    std::memset(bytes, kDirt, info.allocationSize);
  }
  return result;
}

// Without any wish to export it, which lavapipe would refuse.
VkResult CreateSemaphore(VkDevice device, const VkSemaphoreCreateInfo* given,
                         const VkAllocationCallbacks* allocator, VkSemaphore* semaphore) {
  auto type = *Find<VkSemaphoreTypeCreateInfo>(given, VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO);
  type.pNext = nullptr;
  const VkSemaphoreCreateInfo info = {given->sType, &type};
  return REAL(vkCreateSemaphore)(device, &info, allocator, semaphore);
}

void DestroySemaphore(VkDevice device, VkSemaphore semaphore,
                      const VkAllocationCallbacks* allocator) {
  std::unique_lock lock(mutex);
  auto mirror = mirrors.extract(semaphore);
  lock.unlock();
  mirror = {};
  REAL(vkDestroySemaphore)(device, semaphore, allocator);
}

// Null unless it has been exported or imported.
std::shared_ptr<MirroredSemaphore> MirrorOf(VkSemaphore semaphore) {
  const std::lock_guard lock(mutex);
  return mirrors.contains(semaphore) ? mirrors[semaphore] : nullptr;
}

void Mirror(VkDevice device, VkSemaphore semaphore, int fd) {
  const MirroredSemaphore::Calls calls = {REAL(vkGetSemaphoreCounterValue), REAL(vkSignalSemaphore),
                                          REAL(vkWaitSemaphores)};
  const std::lock_guard lock(mutex);
  mirrors[semaphore] = std::make_shared<MirroredSemaphore>(calls, device, semaphore, fd);
}

VkResult ExportSemaphore(VkDevice device, const VkSemaphoreGetFdInfoKHR* info, int* fd) {
  if (!MirrorOf(info->semaphore)) Mirror(device, info->semaphore, MirroredSemaphore::CreateFd());
  *fd = dup(MirrorOf(info->semaphore)->fd());
  return VK_SUCCESS;
}

VkResult ImportSemaphore(VkDevice device, const VkImportSemaphoreFdInfoKHR* info) {
  if (!MirroredSemaphore::Takes(info->fd)) return VK_ERROR_INVALID_EXTERNAL_HANDLE;
  Mirror(device, info->semaphore, info->fd);
  return VK_SUCCESS;
}

VkResult Signal(VkDevice device, const VkSemaphoreSignalInfo* info) {
  const auto mirror = MirrorOf(info->semaphore);
  if (!mirror) return REAL(vkSignalSemaphore)(device, info);
  mirror->Level(info->value);
  return VK_SUCCESS;
}

void Dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  if (z == kFatalDepth) lost = true;
  REAL(vkCmdDispatch)(commands, x, y, z);
}

// Takes what the backend gives: one batch, which signals one timeline.
VkResult Submit(VkQueue queue, uint32_t count, const VkSubmitInfo* info, VkFence fence) {
  if (Is("application")) return REAL(vkQueueSubmit)(real_queue, count, info, fence);
  const auto* points = static_cast<const VkTimelineSemaphoreSubmitInfo*>(info->pNext);
  const auto list = [](const auto* first, uint32_t count) {
    return std::vector(first, first + count);
  };
  const std::lock_guard lock(mutex);
  reinterpret_cast<Queue*>(queue)->held.push_back(
      {list(info->pWaitSemaphores, info->waitSemaphoreCount),
       list(points->pWaitSemaphoreValues, info->waitSemaphoreCount),
       list(info->pWaitDstStageMask, info->waitSemaphoreCount),
       list(info->pCommandBuffers, info->commandBufferCount), info->pSignalSemaphores[0],
       points->pSignalSemaphoreValues[0], ++arrivals});
  return VK_SUCCESS;
}

// The queue whose next submission came last, of those whose waits have been passed on.
Queue* FindOvertaker() {
  Queue* latest = nullptr;
  for (auto& [place, queue] : queues) {
    if (queue.held.empty()) continue;
    const Submission& next = queue.held.front();
    const auto kept = [](VkSemaphore one, uint64_t value) { return promised[one] >= value; };
    if (std::ranges::equal(next.waits, next.values, kept) &&
        (latest == nullptr || next.arrival > latest->held.front().arrival)) {
      latest = &queue;
    }
  }
  return latest;
}

// Work is held until someone looks for its end.
void Release() {
  const std::lock_guard lock(mutex);
  while (Queue* queue = FindOvertaker()) {
    const Submission& next = queue->held.front();
    const uint32_t waits = next.waits.size();
    const VkTimelineSemaphoreSubmitInfo points = {VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                                  nullptr,
                                                  waits,
                                                  next.values.data(),
                                                  1,
                                                  &next.value};
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO,
                               &points,
                               waits,
                               next.waits.data(),
                               next.stages.data(),
                               static_cast<uint32_t>(next.commands.size()),
                               next.commands.data(),
                               1,
                               &next.signal};
    if (REAL(vkQueueSubmit)(real_queue, 1, &info, nullptr) != VK_SUCCESS) lost = true;
    promised[next.signal] = next.value;
    queue->held.pop_front();
  }
}

VkResult GetCounter(VkDevice device, VkSemaphore semaphore, uint64_t* value) {
  if (lost && !Is("resets")) return VK_ERROR_DEVICE_LOST;
  Release();
  return REAL(vkGetSemaphoreCounterValue)(device, semaphore, value);
}

VkResult Wait(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  if (lost) return VK_ERROR_DEVICE_LOST;
  Release();
  return REAL(vkWaitSemaphores)(device, info, timeout);
}

PFN_vkVoidFunction GetDeviceCall(VkDevice device, const char* name);

PFN_vkVoidFunction Replace(std::string_view name, PFN_vkVoidFunction original) {
#define WITH(call, ours) {#call, reinterpret_cast<PFN_vkVoidFunction>(PFN_##call{ours})}
  static const std::map<std::string_view, PFN_vkVoidFunction> replacements = {
      WITH(vkAllocateMemory, Allocate),
      WITH(vkCmdDispatch, Dispatch),
      WITH(vkCreateCommandPool, CreatePool),
      WITH(vkCreateDevice, CreateDevice),
      WITH(vkCreateSemaphore, CreateSemaphore),
      WITH(vkDestroySemaphore, DestroySemaphore),
      WITH(vkEnumerateDeviceExtensionProperties, ListExtensions),
      WITH(vkGetBufferMemoryRequirements, GetRequirements),
      WITH(vkGetDeviceProcAddr, GetDeviceCall),
      WITH(vkGetDeviceQueue, GetQueue),
      WITH(vkGetMemoryHostPointerPropertiesEXT, GetHostTypes),
      WITH(vkGetPhysicalDeviceExternalSemaphoreProperties, GetSemaphoreProperties),
      WITH(vkGetPhysicalDeviceFeatures2, GetFeatures),
      WITH(vkGetPhysicalDeviceMemoryProperties, GetMemory),
      WITH(vkGetPhysicalDeviceProperties, GetProperties),
      WITH(vkGetPhysicalDeviceProperties2, GetAllProperties),
      WITH(vkGetPhysicalDeviceQueueFamilyProperties, GetFamilies),
      WITH(vkGetSemaphoreCounterValue, GetCounter),
      WITH(vkQueueSubmit, Submit),
      WITH(vkSignalSemaphore, Signal),
      WITH(vkWaitSemaphores, Wait)};
#undef WITH
  const auto found = replacements.find(name);
  if (original == nullptr || found == replacements.end()) return original;
  originals[found->first] = original;
  return found->second;
}

PFN_vkVoidFunction GetDeviceCall(VkDevice device, const char* name) {
  if (semaphore_fds_enabled && std::string_view(name) == "vkGetSemaphoreFdKHR") {
    return reinterpret_cast<PFN_vkVoidFunction>(ExportSemaphore);
  }
  if (semaphore_fds_enabled && std::string_view(name) == "vkImportSemaphoreFdKHR") {
    return reinterpret_cast<PFN_vkVoidFunction>(ImportSemaphore);
  }
  return Replace(name, REAL(vkGetDeviceProcAddr)(device, name));
}

}  // namespace

extern "C" VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
  if (lavapipe == nullptr) return VK_ERROR_INCOMPATIBLE_DRIVER;
  return reinterpret_cast<PFN_vkNegotiateLoaderICDInterfaceVersion>(
      dlsym(lavapipe, "vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}

extern "C" PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char* name) {
  const auto find =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(lavapipe, "vk_icdGetInstanceProcAddr"));
  return Replace(name, find(instance, name));
}
