#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "server/control/wait_graph.h"

namespace shunter::control {

// Decides, from one snapshot after another, which waits to fail and which to report. It has no
// clock and no I/O.
class StallPolicy {
 public:
  // Workers answer at different moments, and hear of each other's signals late. So a cycle counts
  // only when it is seen again after this long.
  static constexpr Duration kConfirmation = std::chrono::milliseconds(250);
  static constexpr Duration kLongWait = std::chrono::seconds(30);
  // In one decision. The rest are counted.
  static constexpr size_t kMaxWarnings = 8;

  struct Decision {
    // To fail.
    std::vector<Chain> cycles;
    // To report. Each wait comes up once.
    std::vector<Chain> stalled;
    size_t more_stalled = 0;
    // All that have lasted that long, whenever they were reported.
    size_t still_stalled = 0;
    // When to look again, even if nothing more is submitted.
    Time next = kNever;
  };

  // `whole` says that the snapshot has every worker's every submission.
  Decision Decide(const WaitGraph& graph, bool whole, Time now);

 private:
  // A submission: its device, id and time. The time tells one worker's ids from its successor's.
  using Name = std::tuple<std::string, uint64_t, int64_t>;

  static Name NameOf(const Chain::Step& step);
  void JudgeCycles(const WaitGraph& graph, bool whole, Time now, Decision& decision);
  void JudgeWaiters(const WaitGraph& graph, Time now, Decision& decision);

  // When each will be due. A waiter's is kNever once it has been reported.
  std::map<std::set<Name>, Time> cycles_;
  std::map<Name, Time> waiters_;
};

}  // namespace shunter::control
