#include "server/control/stall_policy.h"

#include <algorithm>

namespace shunter::control {

StallPolicy::Name StallPolicy::NameOf(const Chain::Step& step) {
  return {step.device->device, step.submission->id(), step.submission->submitted()};
}

StallPolicy::Decision StallPolicy::Decide(const WaitGraph& graph, bool whole, Time now) {
  Decision decision;
  JudgeCycles(graph, whole, now, decision);
  JudgeWaiters(graph, now, decision);
  return decision;
}

void StallPolicy::JudgeCycles(const WaitGraph& graph, bool whole, Time now, Decision& decision) {
  constexpr Duration kRetry = std::chrono::seconds(2);
  const auto known = std::exchange(cycles_, {});
  // What is missing could be part of a cycle, or the way out of one.
  if (!whole) {
    decision.next = now + kRetry;
    return;
  }
  for (Chain& cycle : graph.FindCycles()) {
    std::set<Name> members;
    for (const Chain::Step& step : cycle.steps) members.insert(NameOf(step));
    const auto found = known.find(members);
    const Time due = found == known.end() ? now + kConfirmation : found->second;
    if (due <= now) {
      decision.cycles.push_back(std::move(cycle));
    } else {
      cycles_.emplace(std::move(members), due);
    }
    // Failing one can bring another to light.
    decision.next = std::min(decision.next, std::max(due, now));
  }
}

void StallPolicy::JudgeWaiters(const WaitGraph& graph, Time now, Decision& decision) {
  const auto known = std::exchange(waiters_, {});
  for (const Chain::Step& waiter : graph.ListWaiters()) {
    Name name = NameOf(waiter);
    const auto found = known.find(name);
    Time due = found == known.end() ? now + kLongWait : found->second;
    if (due <= now) {
      due = kNever;
      if (decision.stalled.size() < kMaxWarnings) {
        decision.stalled.push_back(graph.Follow(waiter));
      } else {
        ++decision.more_stalled;
      }
    }
    if (due == kNever) ++decision.still_stalled;
    waiters_.emplace(std::move(name), due);
    decision.next = std::min(decision.next, due);
  }
}

}  // namespace shunter::control
