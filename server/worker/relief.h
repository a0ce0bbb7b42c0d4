#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backends/hal/device.h"
#include "server/worker/pool.h"
#include "server/worker/steps.h"

namespace shunter::worker {

// Frees memory when the device has run out. A light round gives back what is idle. A deep one also
// drops the cached programs, lets issued work end, and compacts the pool. Rounds take turns, and
// those who ask meanwhile share the next. For the scheduler thread only.
class Relief {
 public:
  // A deep round waits no longer for issued work, and then leaves the pool as it is if need be.
  static constexpr Duration kLongestFlush = std::chrono::seconds(2);
  static constexpr Duration kLongestTrim = std::chrono::seconds(1);

  struct Hooks {
    // Lets go of what can be made again.
    std::function<void(bool deep)> drop;
    // Its result says whether all the work that is issued now has ended.
    std::function<std::function<bool()>()> mark_issued;
    // Submits copies.
    std::function<Outcome(std::vector<hal::Operation>)> copy;
  };

  Relief(hal::Device& device, Background& background, Pool& pool, Hooks hooks)
      : device_(device), background_(background), pool_(pool), hooks_(std::move(hooks)) {}

  void Request(bool deep, std::function<void()> then);
  // After work has ended. Cheap.
  void Look() {
    if (flushed_ && flushed_()) EndFlush();
  }

 private:
  void StartRound();
  Task Round(bool deep);
  Outcome Flush();
  void EndFlush();
  // Set when all that was let go before the next Deliver has been destroyed.
  Outcome AwaitReleases();
  Outcome Trim();

  hal::Device& device_;
  Background& background_;
  Pool& pool_;
  const Hooks hooks_;

  // For the next round.
  std::vector<std::function<void()>> waiting_;
  bool deep_ = false;

  std::shared_ptr<Steps> round_;
  std::function<bool()> flushed_;
  Outcome flush_;
  Background::Timer patience_;
  const std::shared_ptr<int> trims_overdue_ = std::make_shared<int>();
};

}  // namespace shunter::worker
