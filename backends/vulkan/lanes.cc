#include "backends/vulkan/lanes.h"

#include <algorithm>
#include <cstring>

#include "absl/container/inlined_vector.h"
#include "backends/vulkan/program.h"
#include "base/log/log.h"

namespace shunter::vulkan {
namespace {

// How soon a watcher notices that the lanes are closing.
constexpr uint64_t kWatchNanoseconds = 1'000'000'000;

// Brings a shadow's copy of the span up to date, but for what earlier work is still to write.
void CopyIn(const hal::Span& span) {
  const Memory& memory = MemoryOf(span);
  if (!memory.shadow) return;
  const uint64_t end = span.offset + span.size;
  uint64_t at = span.offset;
  const auto copy_to = [&](uint64_t stop) {
    if (at < stop) std::memcpy(memory.mapped + at, memory.shadow->pages + at, stop - at);
  };
  for (const Shadow::Range& newer : memory.shadow->unreturned) {
    copy_to(std::min(newer.begin, end));
    at = std::max(at, newer.end);
  }
  copy_to(end);
}

void CopyOut(const hal::Span& span, bool succeeded) {
  const Memory& memory = MemoryOf(span);
  if (succeeded) {
    std::memcpy(memory.shadow->pages + span.offset, memory.mapped + span.offset, span.size);
  }
  std::vector<Shadow::Range>& ranges = memory.shadow->unreturned;
  ranges.erase(std::ranges::find(ranges, Shadow::Range{span.offset, span.offset + span.size}));
}

// Readies the shadows that the operations use, and returns the spans to copy out afterwards.
std::vector<hal::Span> PrepareShadows(std::span<const hal::Operation> operations) {
  std::vector<hal::Span> written;
  const auto write = [&](const hal::Span& span) {
    Shadow* shadow = MemoryOf(span).shadow.get();
    if (shadow == nullptr) return;
    const Shadow::Range range = {span.offset, span.offset + span.size};
    shadow->unreturned.insert(std::ranges::upper_bound(shadow->unreturned, range), range);
    written.push_back(span);
  };
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      for (size_t i = 0; i < run->bindings.size(); ++i) {
        // An output too, since a kernel may leave part of it as it was.
        CopyIn(run->bindings[i]);
        if (static_cast<Program*>(run->executable)->parameters[i].written) write(run->bindings[i]);
      }
    } else if (const auto* transfer = std::get_if<hal::Transfer>(&operation)) {
      CopyIn(transfer->from);
      write(transfer->to);
    } else if (const auto* clear = std::get_if<hal::Clear>(&operation)) {
      write(clear->to);
    }
  }
  return written;
}

}  // namespace

Lanes::~Lanes() {
  closing_ = true;
  for (std::thread& watcher : watchers_) watcher.join();
  for (const Lane& lane : lanes_) context_.Wait({lane.progress.get(), lane.submitted});
}

absl::Status Lanes::Open(VkBuffer patterns, bool plain_replay, const std::function<void()>& wake) {
  for (Queue* queue : context_.lane_queues()) {
    ASSIGN_OR_RETURN(Owned<VkSemaphore> progress, context_.CreateTimeline());
    ASSIGN_OR_RETURN(Owned<VkCommandPool> pool, context_.CreateCommandPool(*queue));
    if (wake) watchers_.emplace_back(&Lanes::Watch, this, progress.get(), wake);
    lanes_.push_back({*queue, std::move(progress),
                      CommandCache(context_, std::move(pool), patterns, !plain_replay)});
  }
  return absl::OkStatus();
}

void Lanes::Watch(VkSemaphore progress, const std::function<void()>& wake) {
  for (uint64_t next = 1; !closing_;) {
    const VkResult result = context_.Wait({progress, next}, kWatchNanoseconds);
    if (result == VK_TIMEOUT) continue;
    if (result != VK_SUCCESS) context_.Lose(ToStatus(result, "wait for work"));
    wake();
    if (!context_.health().ok()) return;
    ++next;
  }
}

void Lanes::TimeWork(bool on, Allocator& allocator) {
  if (on && !timer_) {
    absl::StatusOr<std::unique_ptr<Timer>> timer = Timer::Create(context_, allocator);
    if (!timer.ok()) log::Warning("work cannot be timed: " + timer.status().ToString());
    timer_ = std::move(timer).value_or(nullptr);
  }
  timing_ = on && timer_;
}

hal::Ticket Lanes::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                         std::span<const hal::Operation> operations, const Memory* scratch) {
  const hal::Ticket ticket = next(lane);
  Lane& chosen = lanes_[lane];
  std::vector<hal::Ticket>& latest = chosen.issued.emplace_back().waits;
  for (const hal::Ticket& wait : waits) {
    if (wait.lane == lane) continue;
    const auto known = std::ranges::find(latest, wait.lane, &hal::Ticket::lane);
    if (known == latest.end()) {
      latest.push_back(wait);
    } else {
      known->sequence = std::max(known->sequence, wait.sequence);
    }
  }
  // Later work may already depend on this, so it cannot fail alone.
  if (const absl::Status status = Submit(ticket, operations, scratch); !status.ok()) {
    context_.Lose(status);
  }
  return ticket;
}

absl::Status Lanes::Submit(hal::Ticket ticket, std::span<const hal::Operation> operations,
                           const Memory* scratch) {
  RETURN_IF_ERROR(context_.health());
  Lane& lane = lanes_[ticket.lane];
  Issued& issued = lane.issued.back();
  ASSIGN_OR_RETURN(issued.commands, lane.cache.Find(operations, scratch));
  issued.shadowed = PrepareShadows(operations);
  absl::InlinedVector<VkCommandBuffer, 3> handles;
  for (const CommandCache::Recorded& commands : issued.commands) {
    handles.push_back(commands->handle());
  }
  if (timing_ && lane.issued.size() <= Timer::kMostLaps) {
    if (absl::StatusOr<Timer::Lap> lap = timer_->Begin(ticket); lap.ok()) {
      issued.lap = *std::move(lap);
      handles.insert(handles.begin(), issued.lap->before.handle());
      handles.push_back(issued.lap->after.handle());
    }
  }
  // The work waited for has been submitted, so lanes that share a queue cannot block each other.
  absl::InlinedVector<TimelinePoint, 4> points;
  for (const auto& [other, sequence] : issued.waits) {
    points.push_back({lanes_[other].progress.get(), sequence});
  }
  RETURN_IF_ERROR(
      context_.Submit(lane.queue, points, handles, {lane.progress.get(), lane.submitted + 1}));
  ++lane.submitted;
  return absl::OkStatus();
}

uint64_t Lanes::FindEnded(const Lane& lane) {
  uint64_t reached = 0;
  VkResult result =
      context_.api().vkGetSemaphoreCounterValue(context_.device(), lane.progress.get(), &reached);
  // A driver may release the waiters of a lost device by raising its semaphores all the way.
  if (result == VK_SUCCESS && reached > lane.submitted) result = VK_ERROR_DEVICE_LOST;
  // Work that a reset has killed still raises its semaphore, and in Mesa only a wait asks the
  // kernel.
  if (result == VK_SUCCESS && reached > lane.retired) {
    result = context_.Wait({lane.progress.get(), reached});
  }
  if (result != VK_SUCCESS) context_.Lose(ToStatus(result, "finish work"));
  // A refused submission leaves earlier ones running, and their memory must outlast them.
  const bool idle = result != VK_SUCCESS || reached == lane.submitted;
  return idle ? lane.retired + lane.issued.size() : reached;
}

void Lanes::Poll(std::vector<hal::Completion>& completions) {
  const auto returned = [&](const hal::Ticket& ticket) {
    return ticket.sequence <= lanes_[ticket.lane].retired;
  };
  for (uint32_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    if (lane.issued.empty()) continue;
    // After the tickets that it waited for, so that shadows are copied out in order.
    for (const uint64_t ended = FindEnded(lane);
         lane.retired < ended && std::ranges::all_of(lane.issued.front().waits, returned);
         lane.issued.pop_front()) {
      const absl::Status status = context_.health();
      for (const hal::Span& span : lane.issued.front().shadowed) CopyOut(span, status.ok());
      completions.push_back({{index, ++lane.retired}, status});
      if (const std::optional<Timer::Lap>& lap = lane.issued.front().lap; lap && status.ok()) {
        completions.back().times = timer_->Read(completions.back().ticket, *lap);
      }
    }
  }
}

}  // namespace shunter::vulkan
