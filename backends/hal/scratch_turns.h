#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "backends/hal/device.h"
#include "backends/hal/scratch.h"
#include "base/task_runner.h"

namespace shunter::hal {

// Chooses each ticket's scratch, for a device that chains work. A ticket in the shared block waits
// for the one before it there. If nothing else would have made it wait, its lane is given a block
// of its own in the background. An urgent lane is given one before it has had to wait. Belongs to
// the scheduler thread.
class ScratchTurns {
 public:
  struct Turn {
    uint32_t slot = Scratch::kSharedSlot;
    // Valid until the ticket is retired.
    const Memory* memory = nullptr;
    // The ticket's own waits, and any that its turn adds.
    absl::InlinedVector<Ticket, 4> waits;
  };

  // The urgent lanes are the last.
  explicit ScratchTurns(Scratch& scratch, uint32_t urgent_lanes = 0)
      : scratch_(scratch), first_urgent_(scratch.lanes() - urgent_lanes), held_(scratch.lanes()) {}

  // For a ticket that is about to be issued on a compute lane. `size` is not 0, and is claimed.
  Turn Take(Ticket ticket, uint64_t size, std::span<const Ticket> waits, bool must_share = false);

  // Is shown everything that Poll returns.
  void Retire(std::span<const Completion> completions);

 private:
  struct Held {
    uint64_t sequence = 0;
    Scratch::Block block;
  };

  struct Use {
    Ticket ticket;
    uint64_t size = 0;
  };

  void Provide(const Use& use);

  Scratch& scratch_;
  const uint32_t first_urgent_;
  // For each lane, in order.
  std::vector<std::deque<Held>> held_;
  // The latest in the shared block, until it is retired.
  std::optional<Use> latest_;
  std::atomic<bool> providing_ = false;
  TaskRunner thread_;
};

}  // namespace shunter::hal
