#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "backends/hal/device.h"
#include "backends/vulkan/allocator.h"
#include "backends/vulkan/commands.h"
#include "base/clock.h"

namespace shunter::vulkan {

// Times tickets with timestamps. Belongs to the scheduler thread, and outlives its laps.
//
// Few drivers say how their clock stands to the host's, so the offset is fitted: no ticket starts
// before it is issued, or ends after it is seen to. Any ticket that starts at once makes it close.
class Timer {
 public:
  // A lane times no more tickets than this at once.
  static constexpr uint32_t kMostLaps = 64;

  // The caller submits `before` and `after` around the ticket's work.
  struct Lap {
    Commands before;
    Commands after;
    Time issued;
  };

  static absl::StatusOr<std::unique_ptr<Timer>> Create(Context& context, Allocator& allocator);
  explicit Timer(Context& context) : context_(context) {}

  // Fails if the lane's queue cannot tell the time.
  absl::StatusOr<Lap> Begin(hal::Ticket ticket);

  // For a ticket that has ended.
  std::pair<Time, Time> Read(hal::Ticket ticket, const Lap& lap);

 private:
  struct Lane {
    // Null if it cannot be timed.
    Owned<VkCommandPool> pool;
    // The bits of a timestamp that mean something.
    uint64_t mask = 0;
    Time last_end;
  };

  // The first of the ticket's two.
  static uint32_t QueryOf(hal::Ticket ticket) {
    return 2 * (ticket.lane * kMostLaps + ticket.sequence % kMostLaps);
  }
  Duration ToDuration(uint64_t ticks) const;

  Context& context_;
  Owned<VkQueryPool> queries_;
  // The device copies timestamps here, since lavapipe answers the host only once it is idle.
  std::shared_ptr<Block> results_;
  std::vector<Lane> lanes_;
  // The host's time when the device's was zero.
  Time origin_ = Time::min();
};

}  // namespace shunter::vulkan
