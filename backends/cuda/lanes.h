#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "backends/cuda/context.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/operator.h"
#include "backends/cuda/settings.h"
#include "backends/cuda/timer.h"
#include "backends/hal/device.h"
#include "base/clock.h"
#include "base/relay.h"

namespace shunter::cuda {

// A stream per lane. After each ticket's work the stream writes the ticket's number to pinned
// memory, which is quicker to poll than the driver, and records an event for other lanes to wait
// on. Belongs to the scheduler thread.
//
// A launch takes as long as scheduling it does. So while small work comes thick and fast, a second
// thread makes the launches. It saves the events too, and another lane then waits on the number.
class Lanes {
 public:
  // Puts one operation on a lane's stream. Calls do not overlap, but may come from either thread.
  // Later work may already depend on it, so if it fails the device is lost.
  using Launcher = std::function<absl::Status(const hal::Operation&, const Manner&, CUstream)>;

  Lanes(Context& context, const Settings& settings, Launcher launcher)
      : context_(context), settings_(settings), launcher_(std::move(launcher)) {}

  absl::Status Open();

  // What the lane's next Issue will return.
  hal::Ticket next(uint32_t lane) const {
    return {lane, lanes_[lane].retired + lanes_[lane].events.size() + 1};
  }

  // As in hal::Device.
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations, const Manner& manner, bool timed);
  void Poll(std::vector<hal::Completion>& completions);

  // Waits for all issued work.
  void Drain();

 private:
  struct Lane {
    Stream stream;
    // The sequence number of the last ticket that Poll returned.
    uint64_t retired = 0;
    // One for each later ticket; null if it was relayed, or the device was lost first.
    std::deque<Event> events;
    // For those of them that are timed, with their sequence numbers.
    std::deque<std::pair<uint64_t, Timer::Lap>> laps;
    Time last_lap_end;
  };

  // The end of a ticket, which may have no event.
  struct Mark {
    hal::Ticket ticket;
    CUevent event = nullptr;
  };

  struct Job {
    Mark end;
    CUstream stream = nullptr;
    std::span<const hal::Operation> operations;
    absl::InlinedVector<Mark, 1> waits;
    Manner manner;
    // Null unless it is timed.
    CUevent lap_start = nullptr;
    CUevent lap_end = nullptr;
  };

  // Written by the card: the low bits of the last ticket that has ended.
  struct alignas(64) Progress {
    std::atomic<uint32_t> sequence;
  };
  struct alignas(4096) Page {
    std::array<Progress, 64> lanes;
  };

  Event TakeEvent();
  void BeginLap(Job& job);
  void EndLap(hal::Completion& completion);
  bool ShouldRelay(bool lane_is_busy);
  void Start(const Job& job);
  absl::Status Launch(const Job& job);
  CUdeviceptr ProgressOf(uint32_t lane) const;
  void Lose(const absl::Status& cause);
  bool FirstHasEnded(uint32_t index) const;
  void LookForFault();

  Context& context_;
  const Settings settings_;
  const Launcher launcher_;
  std::deque<Lane> lanes_;
  std::vector<Event> spare_events_;
  const std::unique_ptr<Page> page_ = std::make_unique<Page>();
  std::unique_ptr<Memory> pinned_page_;
  Time next_look_;
  Timer timer_;

  // Rises while tickets come close together and find their lanes busy, and otherwise falls. So one
  // call at a time never pays for the handover.
  uint32_t streak_ = 0;
  Time last_issue_;
  // Null if there are too few cores.
  std::unique_ptr<Relay<Job>> relay_;
};

}  // namespace shunter::cuda
