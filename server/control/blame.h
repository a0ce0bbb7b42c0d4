// Who has killed a device's workers, and what follows for them. It has no clock and no I/O.
//
// A module gets a strike only if nothing else could have done it. If several could, they are all
// put on probation, when each piece of their work has the device to itself. So the next fault has
// one suspect, and a module is never struck for the company that it kept.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "base/clock.h"
#include "server/control/flights.h"

namespace shunter::control {

// What the watchdog makes of a worker's flights.
struct WatchdogFinding {
  // If present, the worker is to be killed for this one.
  std::optional<Flight> overdue;
  // Otherwise none can be overdue before then.
  Time next;
};
// With `issue_runs_work`, the scheduler's thread may run a kernel itself. Otherwise, if that thread
// is stuck in a driver, it is waiting for older work.
WatchdogFinding FindOverdue(std::span<const Flight> flights, Duration limit, Time now,
                            bool issue_runs_work);

// A death that did not come from outside. Modules go by their keys.
struct Fault {
  std::vector<Flight> flights;
  // False if some flights may be missing.
  bool whole = true;
  // If the watchdog killed the worker.
  std::optional<Flight> overdue;
  // The modules that were loading, and those that have loaded on the device before.
  std::vector<uint64_t> loading;
  std::set<uint64_t> proven;
};

struct Verdict {
  // The submission that is not to be run again.
  std::optional<Flight> culprit;
  // The modules that could have done it, which go on probation for this long.
  std::set<uint64_t> suspects;
  std::chrono::seconds probation = {};
  // The one suspect has got a strike. If this is not zero, it is now quarantined for so long.
  bool struck = false;
  std::chrono::seconds quarantine = {};
};

class Blame {
 public:
  static constexpr int kStrikes = 2;
  // Each doubles when it comes again.
  static constexpr std::chrono::seconds kFirstQuarantine{30}, kLongestQuarantine{3600};
  static constexpr std::chrono::seconds kFirstProbation{10}, kLongestProbation{320};
  // After this long without a fault or a quarantine, the past is forgotten.
  static constexpr std::chrono::minutes kMemory{10};

  Verdict Judge(const Fault& fault, Time now);

  // Zero if the module is not quarantined.
  std::chrono::seconds QuarantineLeft(uint64_t module, Time now) const;
  void Pardon(uint64_t module) { records_.erase(module); }

 private:
  struct Record {
    int strikes = 0;
    std::chrono::seconds quarantine = {};
    // The time of the last strike, or the end of its quarantine.
    Time until;
  };

  std::map<uint64_t, Record> records_;
  // As of the last fault that nobody was struck for.
  std::chrono::seconds probation_ = {};
  Time unsolved_;
};

}  // namespace shunter::control
