#include "backends/vulkan/timer.h"

#include <algorithm>
#include <cstring>

namespace shunter::vulkan {

absl::StatusOr<std::unique_ptr<Timer>> Timer::Create(Context& context, Allocator& allocator) {
  auto timer = std::make_unique<Timer>(context);
  for (const Queue* queue : context.lane_queues()) {
    Lane& lane = timer->lanes_.emplace_back();
    const VkQueueFamilyProperties& family = context.card().families[queue->family];
    // A queue that only transfers can neither reset a query nor copy its result.
    if (family.timestampValidBits == 0 || (family.queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    lane.mask = UINT64_MAX >> (64 - family.timestampValidBits);
    ASSIGN_OR_RETURN(lane.pool, context.CreateCommandPool(*queue));
  }
  const VkQueryPoolCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
      .queryType = VK_QUERY_TYPE_TIMESTAMP,
      .queryCount = static_cast<uint32_t>(timer->lanes_.size() * kMostLaps * 2)};
  const Api& api = context.api();
  ASSIGN_OR_RETURN(timer->queries_, context.Create(api.vkCreateQueryPool, api.vkDestroyQueryPool,
                                                   info, "create timestamps"));
  ASSIGN_OR_RETURN(timer->results_, allocator.AllocateMapped(info.queryCount * sizeof(uint64_t)));
  return timer;
}

absl::StatusOr<Timer::Lap> Timer::Begin(hal::Ticket ticket) {
  VkCommandPool pool = lanes_[ticket.lane].pool.get();
  if (pool == nullptr) return absl::FailedPreconditionError("the queue has no timestamps");
  const Api& api = context_.api();
  const uint32_t query = QueryOf(ticket);
  constexpr auto kOnceIdle = VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT;

  ASSIGN_OR_RETURN(Commands before, Commands::Begin(context_, pool, nullptr, /*reused=*/false));
  api.vkCmdResetQueryPool(before.handle(), queries_.get(), query, 2);
  api.vkCmdWriteTimestamp(before.handle(), kOnceIdle, queries_.get(), query);
  RETURN_IF_ERROR(before.End());

  ASSIGN_OR_RETURN(Commands after, Commands::Begin(context_, pool, nullptr, /*reused=*/false));
  api.vkCmdWriteTimestamp(after.handle(), kOnceIdle, queries_.get(), query + 1);
  api.vkCmdCopyQueryPoolResults(after.handle(), queries_.get(), query, 2, results_->buffer.get(),
                                query * sizeof(uint64_t), sizeof(uint64_t),
                                VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
  RETURN_IF_ERROR(after.End());
  return Lap{std::move(before), std::move(after), Clock::now()};
}

std::pair<Time, Time> Timer::Read(hal::Ticket ticket, const Lap& lap) {
  Lane& lane = lanes_[ticket.lane];
  std::array<uint64_t, 2> ticks = {};
  std::memcpy(ticks.data(), results_->mapped + QueryOf(ticket) * sizeof(uint64_t), sizeof ticks);
  const Duration since_origin = ToDuration(ticks[0] & lane.mask);
  const Duration length = ToDuration((ticks[1] - ticks[0]) & lane.mask);
  const Time now = Clock::now();
  origin_ = std::min(std::max(origin_, lap.issued - since_origin), now - length - since_origin);
  const Time start = std::max({origin_ + since_origin, lap.issued, lane.last_end});
  lane.last_end = std::min(start + length, now);
  return {start, lane.last_end};
}

Duration Timer::ToDuration(uint64_t ticks) const {
  const long double period = context_.card().properties.limits.timestampPeriod;
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<long double, std::nano>(ticks * period));
}

}  // namespace shunter::vulkan
