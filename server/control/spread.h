// Which of the devices of one kind a module should be on. It is a pure function of a snapshot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/inlined_vector.h"

namespace shunter::control {

enum class Presence {
  kAbsent,
  kLoading,
  kLoaded,
  // Absent, and a load there has failed.
  kRefused,
};

// A device that has a worker, and code in the module.
struct Peer {
  Presence presence = Presence::kAbsent;
  // As on the LoadBoard.
  uint32_t load = 0;
  // It is as fast as the first, and has memory to spare for the module.
  bool suits = true;
};

// Both hold places among the peers.
struct Spread {
  // Where calls may go now. Empty only if there are no peers.
  absl::InlinedVector<size_t, 8> callable;
  // Where to start another replica, in the background.
  std::optional<size_t> grow;
};

// Calls go where the weights are, so none waits for a load that it could do without. A replica
// costs memory, so one is added only while all the others are busy, and one at a time.
Spread PlanSpread(std::span<const Peer> peers);

}  // namespace shunter::control
