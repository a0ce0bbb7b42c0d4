#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/vulkan/card.h"
#include "base/status.h"

namespace shunter::vulkan {

// Several lanes may share one.
struct Queue {
  uint32_t family = 0;
  uint32_t index = 0;
  bool urgent = false;
  VkQueue handle = nullptr;
  std::mutex mutex;
};

struct TimelinePoint {
  VkSemaphore semaphore = nullptr;
  uint64_t value = 0;
};

// A logical device, its queues, and whether it has been lost. Thread-safe.
class Context {
 public:
  static absl::StatusOr<std::unique_ptr<Context>> Open(uint32_t index, bool urgent_lanes);

  const Api& api() const { return api_; }
  const Card& card() const { return card_; }
  VkDevice device() const { return device_.get(); }

  // One for each compute lane, then the copy lane's.
  const std::vector<Queue*>& lane_queues() const { return lane_queues_; }
  // For filling new memory.
  Queue& upload_queue() const { return *upload_queue_; }
  // Those of all the queues, each once.
  const std::vector<uint32_t>& families() const { return families_; }

  // As ToStatus, and notices the loss of the device.
  absl::Status Check(VkResult result, const char* action);

  // Takes a handle that was made on this device.
  template <typename Handle, typename Destroy>
  Owned<Handle> Own(Handle handle, Destroy destroy) const {
    return {handle, [device = device(), destroy](Handle old) { destroy(device, old, nullptr); }};
  }

  // Makes a handle with a pair of calls such as vkCreateBuffer and vkDestroyBuffer.
  template <typename Info, typename Handle, typename Destroy>
  absl::StatusOr<Owned<Handle>> Create(VkResult (*create)(VkDevice, const Info*,
                                                          const VkAllocationCallbacks*, Handle*),
                                       Destroy destroy, const Info& info, const char* action) {
    Handle handle = nullptr;
    RETURN_IF_ERROR(Check(create(device(), &info, nullptr, &handle), action));
    return Own(handle, destroy);
  }

  // A timeline semaphore at 0. `next` extends its VkSemaphoreCreateInfo.
  absl::StatusOr<Owned<VkSemaphore>> CreateTimeline(const void* next = nullptr);
  absl::StatusOr<Owned<VkCommandPool>> CreateCommandPool(const Queue& queue);

  absl::Status Submit(Queue& queue, std::span<const TimelinePoint> waits,
                      std::span<const VkCommandBuffer> commands, TimelinePoint signal);
  // VK_TIMEOUT if the point is not reached in time.
  VkResult Wait(TimelinePoint point, uint64_t nanoseconds = UINT64_MAX) const;

  // The first cause is kept.
  void Lose(const absl::Status& cause);
  absl::Status health() const { return lost_ ? cause_ : absl::OkStatus(); }

 private:
  absl::Status ChooseQueues(bool urgent_lanes);
  // A queue of the family that nothing has yet, or null.
  Queue* TakeQueue(uint32_t family);
  absl::Status CreateDevice();

  std::unique_ptr<Instance> instance_;
  Card card_;
  Api api_;
  Owned<VkDevice> device_;
  std::deque<Queue> queues_;
  std::vector<Queue*> lane_queues_;
  Queue* upload_queue_ = nullptr;
  std::vector<uint32_t> families_;

  std::once_flag losing_;
  absl::Status cause_;
  std::atomic<bool> lost_ = false;
};

}  // namespace shunter::vulkan
