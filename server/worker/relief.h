#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "backends/hal/device.h"
#include "server/worker/pool.h"
#include "server/worker/residency.h"
#include "server/worker/steps.h"

namespace shunter::worker {

// Frees memory when the device has run out. Pleas are served in turn, and each is tried again after
// each of these, until it fits:
//
// - A light round gives back what is idle.
// - Idle modules are evicted, one at a time.
// - A deep round also lets issued work end, compacts the pool and drops the cached programs. It
//   comes before any eviction if the gaps in the pool would do.
// - Busy modules are closed until they are idle. A load that waits for that lets other kinds of
//   plea go by, since the calls that it waits for may have made them.
//
// For the scheduler thread only.
class Relief {
 public:
  // A deep round waits no longer for issued work, and then leaves the pool as it is if need be.
  static constexpr Duration kLongestFlush = std::chrono::seconds(2);
  static constexpr Duration kLongestTrim = std::chrono::seconds(1);
  // A deep round slows every module, so within this time of one the next is the last resort.
  static constexpr Duration kBetweenDeepRounds = std::chrono::seconds(10);
  // For busy modules, while the line does not move.
  static constexpr Duration kLongestWait = std::chrono::seconds(30);

  struct Hooks {
    // Lets go of what can be made again.
    std::function<void(bool deep)> drop;
    // Its result says whether all the work that is issued now has ended.
    std::function<std::function<bool()>()> mark_issued;
    // Submits copies.
    std::function<Outcome(std::vector<hal::Operation>)> copy;
    // The bytes of buffers, which nothing here can free.
    std::function<uint64_t()> held;
  };

  // `capacity` is what the device can hold in all.
  Relief(hal::Device& device, Background& background, Pool& pool, Residency& residency,
         uint64_t capacity, Hooks hooks)
      : device_(device),
        background_(background),
        pool_(pool),
        residency_(residency),
        capacity_(capacity),
        hooks_(std::move(hooks)) {}

  void Plead(Background::Plea plea);
  bool busy() const { return server_ != nullptr; }
  // After work has ended. Cheap.
  void Look() {
    if (over_ && over_()) EndWait();
  }

 private:
  struct Waiting {
    Background::Plea plea;
    // Rises in the order of arrival.
    uint64_t number = 0;
    Time arrived;
    // On the device, when it was last tried.
    uint64_t bytes_in_use = 0;
  };

  Task ServeLine();
  // OK if it did not have to give up.
  Task Serve(Waiting& waiting);
  Task Insist(Waiting& waiting);
  // Likewise, if it no longer lacks memory.
  Task Attempt(Waiting& waiting);
  bool CouldFit(const Background::Plea& plea) const;
  bool CompactionSuffices(const Background::Plea& plea) const;
  Task AwaitBusyModules(const Waiting& waiting);
  Task Round(bool deep);

  // One at a time.
  Outcome WaitUntil(std::function<bool()> over, Duration longest);
  void EndWait();
  Outcome AwaitChange(uint64_t changes, uint64_t last_number);
  // Set when all that was let go before the next Deliver has been destroyed.
  Outcome AwaitReleases();
  Outcome Trim();

  hal::Device& device_;
  Background& background_;
  Pool& pool_;
  Residency& residency_;
  const uint64_t capacity_;
  const Hooks hooks_;

  std::deque<Waiting> line_;
  uint64_t last_number_ = 0;
  // Pleas up to this one have had a deep round, and nothing has come or gone since.
  uint64_t swept_ = 0;
  Time next_deep_round_;
  // When the first in line last got its memory.
  Time moved_;

  std::shared_ptr<Steps> server_;
  std::function<bool()> over_;
  Outcome wait_;
  Background::Timer patience_;
  const std::shared_ptr<int> trims_overdue_ = std::make_shared<int>();
};

}  // namespace shunter::worker
