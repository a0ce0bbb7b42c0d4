#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/cuda/context.h"
#include "backends/hal/device.h"

namespace shunter::cuda {

// A stream per lane, and an event for each ticket in flight. Belongs to the scheduler thread.
class Lanes {
 public:
  explicit Lanes(Context& context) : context_(context) {}

  absl::Status Open(uint32_t count);

  // `launch` puts the ticket's work on the lane's stream. Later work may already depend on it, so
  // if it fails the device is lost.
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    absl::FunctionRef<absl::Status(CUstream)> launch);

  void Poll(std::vector<hal::Completion>& completions);

  // Waits for all issued work.
  void Drain();

 private:
  struct Lane {
    Stream stream;
    // The sequence number of the last ticket that Poll returned.
    uint64_t retired = 0;
    // One for each later ticket; null if the device was lost first.
    std::deque<Event> events;
  };

  absl::StatusOr<Event> Start(Lane& lane, std::span<const hal::Ticket> waits,
                              absl::FunctionRef<absl::Status(CUstream)> launch);
  bool FirstHasEnded(const Lane& lane);

  Context& context_;
  std::deque<Lane> lanes_;
  std::vector<Event> spare_events_;
};

}  // namespace shunter::cuda
