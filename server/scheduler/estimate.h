#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "base/clock.h"

namespace shunter::scheduler {

// How long a piece of work takes, from its latest runs. It errs on the short side, since other work
// on the device only ever adds to a run.
class Estimate {
 public:
  static constexpr uint32_t kRuns = 8;
  // The first run is cold.
  static constexpr uint32_t kFewestRuns = 2;
  static constexpr uint32_t kMostRefusals = 16;

  std::optional<Duration> value() const { return value_; }

  void Record(Duration taken);

  // Work has been dropped on the strength of this. Dropped work is not timed, so after
  // kMostRefusals in a row the estimate starts afresh.
  void NoteRefusal();

 private:
  std::array<Duration, kRuns> runs_ = {};
  uint64_t count_ = 0;
  uint32_t refusals_ = 0;
  std::optional<Duration> value_;
};

// Of an entry point at one shape.
struct Estimates {
  Estimate alone;
  // Of the batches that such a call has led, by their rows rounded up to a power of two.
  std::map<uint32_t, Estimate> batches;
};

}  // namespace shunter::scheduler
