// The scheduler's lending of priorities: work runs at the highest priority of all that waits for
// it, through its queue or a timeline. So along a queue priorities never rise, and a walk towards
// its head can stop at the first that is high enough.
#include "server/scheduler/scheduler.h"

namespace shunter::scheduler {

void Scheduler::Inherit(Entry& entry) {
  if (!lending_) {
    if (!only_priority_) only_priority_ = entry.priority;
    if (*only_priority_ == entry.priority) return;
    lending_ = true;
    for (const auto& [id, other] : entries_) {
      if (&other != &entry) Register(other);
    }
  }
  for (const Point& signal : entry.submission.signals) {
    // Its waiters are those that no lower signal will release.
    const TimelineState& state = timelines_[signal.timeline];
    const auto above = state.signallers.upper_bound({signal.value, UINT64_MAX});
    const uint64_t covered = std::max(
        state.timeline.value(), above == state.signallers.begin() ? 0 : std::prev(above)->first);
    for (auto waiter = state.waiters.upper_bound({covered, UINT64_MAX});
         waiter != state.waiters.end() && waiter->first <= signal.value; ++waiter) {
      const Entry& other = entries_.at(waiter->second);
      if (other.state == Entry::State::kWaiting) {
        entry.priority = std::max(entry.priority, other.priority);
      }
    }
  }
  Register(entry);
  Lend(entry);
}

void Scheduler::Register(const Entry& entry) {
  const Submission& submission = entry.submission;
  for (const auto& [timeline, value] : submission.waits) {
    timelines_[timeline].waiters.emplace(value, submission.id);
  }
  for (const auto& [timeline, value] : submission.signals) {
    timelines_[timeline].signallers.emplace(value, submission.id);
  }
}

void Scheduler::Deregister(const Entry& entry) {
  const Submission& submission = entry.submission;
  for (const auto& [timeline, value] : submission.waits) {
    timelines_[timeline].waiters.erase({value, submission.id});
  }
  for (const auto& [timeline, value] : submission.signals) {
    timelines_[timeline].signallers.erase({value, submission.id});
  }
}

void Scheduler::Lend(Entry& lender) {
  absl::InlinedVector<Entry*, 8> raised = {&lender};
  const auto raise = [&](Entry& entry) {
    if (entry.priority >= lender.priority) return;
    const bool ranked = entry.rank.has_value();
    Unrank(entry);
    entry.priority = lender.priority;
    if (ranked) MakeReady(entry);
    if (entry.state == Entry::State::kWaiting) raised.push_back(&entry);
  };
  while (!raised.empty()) {
    const Entry& entry = *raised.back();
    raised.pop_back();
    Queue& queue = queues_.at(entry.submission.queue);
    if (entry.place != queue.waiting.begin()) {
      raise(**std::prev(entry.place));
    } else if (!queue.started.empty()) {
      // Of started work only that in steps has more to issue, and it is first on its queue.
      raise(*queue.started.front());
    }
    for (const Point& wait : entry.submission.waits) {
      const TimelineState& state = timelines_[wait.timeline];
      const auto first = state.signallers.lower_bound({wait.value, 0});
      if (first != state.signallers.end() && !state.timeline.Outcome(wait.value)) {
        raise(entries_.at(first->second));
      }
    }
  }
}

}  // namespace shunter::scheduler
