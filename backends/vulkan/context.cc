#include "backends/vulkan/context.h"

#include <algorithm>
#include <optional>

#include "absl/container/inlined_vector.h"

namespace shunter::vulkan {
namespace {

constexpr uint32_t kMostComputeLanes = 4;

// The family that can run the most lanes. On a tie, one with no graphics, whose work a display's
// does not hold up.
std::optional<uint32_t> FindComputeFamily(std::span<const VkQueueFamilyProperties> families) {
  std::optional<uint32_t> best;
  const auto merit = [&](uint32_t family) {
    return std::pair(std::min(families[family].queueCount, kMostComputeLanes),
                     (families[family].queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0);
  };
  for (uint32_t family = 0; family < families.size(); ++family) {
    if ((families[family].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    if (!best || merit(family) > merit(*best)) best = family;
  }
  return best;
}

// The family of the copy engines. Those of video engines can copy too, and are left alone.
std::optional<uint32_t> FindTransferFamily(std::span<const VkQueueFamilyProperties> families) {
  for (uint32_t family = 0; family < families.size(); ++family) {
    constexpr VkQueueFlags kIgnored = VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT;
    if ((families[family].queueFlags & ~kIgnored) == VK_QUEUE_TRANSFER_BIT) return family;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Context>> Context::Open(uint32_t index, bool urgent_lanes) {
  auto context = std::make_unique<Context>();
  ASSIGN_OR_RETURN(context->instance_, Instance::Open());
  ASSIGN_OR_RETURN(context->card_, Card::Examine(*context->instance_, index));
  context->api_ = context->instance_->api();
  RETURN_IF_ERROR(context->ChooseQueues(urgent_lanes));
  RETURN_IF_ERROR(context->CreateDevice());
  return context;
}

Queue* Context::TakeQueue(uint32_t family) {
  const uint32_t taken = std::ranges::count(queues_, family, &Queue::family);
  if (taken == card_.families[family].queueCount) return nullptr;
  if (taken == 0) families_.push_back(family);
  Queue& queue = queues_.emplace_back();
  queue.family = family;
  queue.index = taken;
  return &queue;
}

absl::Status Context::ChooseQueues(bool urgent_lanes) {
  const std::optional<uint32_t> compute = FindComputeFamily(card_.families);
  if (!compute) return absl::FailedPreconditionError(card_.name + " has no compute queue");
  while (lane_queues_.size() < kMostComputeLanes) {
    Queue* queue = TakeQueue(*compute);
    if (queue == nullptr) break;
    lane_queues_.push_back(queue);
  }
  const std::optional<uint32_t> transfer = FindTransferFamily(card_.families);
  const auto take_for_copies = [&] {
    Queue* queue = transfer ? TakeQueue(*transfer) : nullptr;
    if (queue == nullptr) queue = TakeQueue(*compute);
    // The scheduler fills the lowest lanes first, so the last is the least busy.
    return queue != nullptr ? queue : lane_queues_.back();
  };
  Queue* const copy_queue = take_for_copies();
  upload_queue_ = take_for_copies();
  while (urgent_lanes && lane_queues_.size() < size_t{2} * kMostComputeLanes) {
    Queue* queue = TakeQueue(*compute);
    if (queue == nullptr) break;
    queue->urgent = true;
    lane_queues_.push_back(queue);
  }
  lane_queues_.push_back(copy_queue);
  return absl::OkStatus();
}

absl::Status Context::CreateDevice() {
  const bool ranked = std::ranges::any_of(queues_, &Queue::urgent);
  std::deque<std::vector<float>> priorities;
  std::vector<VkDeviceQueueCreateInfo> requests;
  requests.reserve(families_.size());
  for (const uint32_t family : families_) {
    std::vector<float>& own = priorities.emplace_back();
    for (const Queue& queue : queues_) {
      if (queue.family == family) own.push_back(ranked && !queue.urgent ? 0 : 1);
    }
    requests.push_back({.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                        .queueFamilyIndex = family,
                        .queueCount = static_cast<uint32_t>(own.size()),
                        .pQueuePriorities = own.data()});
  }
  Features features = card_.features;
  const VkDeviceCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = features.Link(
          card_.has_version_1_3,
          card_.has_null_descriptors() || features.robustness2.robustBufferAccess2 != 0,
          card_.has_matrices()),
      .queueCreateInfoCount = static_cast<uint32_t>(requests.size()),
      .pQueueCreateInfos = requests.data(),
      .enabledExtensionCount = static_cast<uint32_t>(card_.extensions.size()),
      .ppEnabledExtensionNames = card_.extensions.data()};
  VkDevice device = nullptr;
  RETURN_IF_ERROR(WithContext(
      ToStatus(api_.vkCreateDevice(card_.handle, &info, nullptr, &device), "open the device"),
      card_.name));
#define SHUNTER_VULKAN_FIND(name) \
  api_.name = reinterpret_cast<PFN_##name>(api_.vkGetDeviceProcAddr(device, #name));
  SHUNTER_VULKAN_DEVICE_CALLS(SHUNTER_VULKAN_FIND)
#undef SHUNTER_VULKAN_FIND
  device_ = {device, [this](VkDevice old) { api_.vkDestroyDevice(old, nullptr); }};
  for (Queue& queue : queues_)
    api_.vkGetDeviceQueue(device, queue.family, queue.index, &queue.handle);
  return absl::OkStatus();
}

absl::Status Context::Check(VkResult result, const char* action) {
  absl::Status status = ToStatus(result, action);
  if (result != VK_ERROR_DEVICE_LOST) return status;
  Lose(status);
  return health();
}

void Context::Lose(const absl::Status& cause) {
  std::call_once(losing_, [&] {
    cause_ = WithContext(absl::InternalError(cause.message()), "the GPU is lost");
    lost_ = true;
  });
}

absl::StatusOr<Owned<VkSemaphore>> Context::CreateTimeline(const void* next) {
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .pNext = next,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  return Create(api_.vkCreateSemaphore, api_.vkDestroySemaphore, info, "create a semaphore");
}

absl::StatusOr<Owned<VkCommandPool>> Context::CreateCommandPool(const Queue& queue) {
  const VkCommandPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .queueFamilyIndex = queue.family};
  return Create(api_.vkCreateCommandPool, api_.vkDestroyCommandPool, info, "create a command pool");
}

absl::Status Context::Submit(Queue& queue, std::span<const TimelinePoint> waits,
                             std::span<const VkCommandBuffer> commands, TimelinePoint signal) {
  absl::InlinedVector<VkSemaphore, kMostComputeLanes> semaphores;
  absl::InlinedVector<uint64_t, kMostComputeLanes> values;
  for (const auto& [semaphore, value] : waits) {
    semaphores.push_back(semaphore);
    values.push_back(value);
  }
  const absl::InlinedVector<VkPipelineStageFlags, kMostComputeLanes> stages(
      waits.size(), VK_PIPELINE_STAGE_ALL_COMMANDS_BIT);
  const VkTimelineSemaphoreSubmitInfo points = {
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .waitSemaphoreValueCount = static_cast<uint32_t>(waits.size()),
      .pWaitSemaphoreValues = values.data(),
      .signalSemaphoreValueCount = 1,
      .pSignalSemaphoreValues = &signal.value};
  const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .pNext = &points,
                             .waitSemaphoreCount = static_cast<uint32_t>(waits.size()),
                             .pWaitSemaphores = semaphores.data(),
                             .pWaitDstStageMask = stages.data(),
                             .commandBufferCount = static_cast<uint32_t>(commands.size()),
                             .pCommandBuffers = commands.data(),
                             .signalSemaphoreCount = 1,
                             .pSignalSemaphores = &signal.semaphore};
  const std::lock_guard lock(queue.mutex);
  return Check(api_.vkQueueSubmit(queue.handle, 1, &info, nullptr), "submit work");
}

VkResult Context::Wait(TimelinePoint point, uint64_t nanoseconds) const {
  const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                    .semaphoreCount = 1,
                                    .pSemaphores = &point.semaphore,
                                    .pValues = &point.value};
  return api_.vkWaitSemaphores(device(), &info, nanoseconds);
}

}  // namespace shunter::vulkan
