#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

namespace shunter::scheduler {
namespace {

bool SignalSameTimeline(const Submission& first, const Submission& second) {
  return std::ranges::find_first_of(first.signals, second.signals, {}, &Point::timeline,
                                    &Point::timeline) != first.signals.end();
}

// Nothing is chained behind such work.
bool RunsAlone(const Submission& submission) {
  return submission.kind == WorkKind::kModel || submission.in_steps;
}

}  // namespace

Scheduler::Scheduler(const hal::Capabilities& capabilities, Owner& owner)
    : chains_work_(capabilities.chains_work), owner_(owner), lanes_(capabilities) {}

void Scheduler::Submit(Submission submission) {
  const SubmissionId id = submission.id;
  if (submission.deadline != kNever) deadlines_.emplace(submission.deadline, id);
  for (const Points* points : {&submission.waits, &submission.signals}) {
    for (const Point& point : *points) ++timelines_[point.timeline].uses;
  }
  Queue& queue = queues_[submission.queue];
  Entry& entry = entries_[id];
  entry.submission = std::move(submission);
  entry.place = queue.waiting.insert(queue.waiting.end(), &entry);
  to_examine_.push_back(id);
}

void Scheduler::Prepared(SubmissionId id, absl::Status status,
                         std::shared_ptr<const Membership> membership) {
  if (Entry* entry = FindWaiting(id)) {
    entry->prepared = std::move(status);
    if (membership && membership->takes_model_lane) entry->submission.kind = WorkKind::kModel;
    entry->membership = std::move(membership);
    to_examine_.push_back(id);
  }
}

void Scheduler::PreparedInSteps(SubmissionId id, std::shared_ptr<const Membership> membership) {
  if (Entry* entry = FindWaiting(id)) entry->submission.in_steps = true;
  Prepared(id, absl::OkStatus(), std::move(membership));
}

bool Scheduler::Pause(hal::Ticket ticket) {
  Entry& entry = entries_.at(lanes_.TakeOldest(ticket.lane));
  entry.state = Entry::State::kPaused;
  entry.ticket.reset();
  if (entry.result.ok()) return true;
  Conclude(entry.submission.id, entry.result);
  return false;
}

void Scheduler::Resume(SubmissionId id) {
  Entry& entry = entries_.at(id);
  entry.rank = Rank(-entry.submission.priority, ++times_ready_);
  ReadyFor(entry).emplace(*entry.rank, &entry);
}

void Scheduler::Conclude(SubmissionId id, absl::Status result) {
  Entry& entry = entries_.at(id);
  Unrank(entry);
  batcher_.Ended(*entry.membership->policy);
  entry.state = Entry::State::kEnded;
  entry.result = std::move(result);
  finishing_.insert(entry.submission.queue);
  FinishEnded();
}

void Scheduler::Cancel(SubmissionId id, absl::Status cause) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  if (entry.state == Entry::State::kWaiting) {
    End(entry, std::move(cause), Report::kPromptly);
  } else if (entry.state == Entry::State::kPaused) {
    Conclude(id, std::move(cause));
  } else if (entry.state == Entry::State::kIssued && entry.submission.in_steps) {
    entry.result.Update(std::move(cause));
  }
}

void Scheduler::Complete(const hal::Completion& completion, std::span<const absl::Status> each) {
  Entry& leader = entries_.at(lanes_.TakeOldest(completion.ticket.lane));
  if (leader.membership) batcher_.Ended(*leader.membership->policy);
  for (size_t i = 0; i <= leader.followers.size(); ++i) {
    Entry& entry = i == 0 ? leader : entries_.at(leader.followers[i - 1]);
    entry.state = Entry::State::kEnded;
    entry.result = each.empty() ? completion.status : each[i];
    finishing_.insert(entry.submission.queue);
  }
  FinishEnded();
}

void Scheduler::Advance(TimelineId timeline, uint64_t value) {
  Recheck(timelines_[timeline].timeline.Advance(value));
}

void Scheduler::Fail(TimelineId timeline, absl::Status cause) {
  Recheck(timelines_[timeline].timeline.Fail(std::move(cause)));
}

void Scheduler::Confirm(TimelineId timeline, uint64_t value) {
  Recheck(timelines_[timeline].timeline.Confirm(value));
}

void Scheduler::Forget(TimelineId timeline) {
  TimelineState& state = timelines_[timeline];
  state.forgotten = true;
  if (state.uses == 0) timelines_.erase(timeline);
}

const Timeline* Scheduler::Find(TimelineId timeline) const {
  const auto found = timelines_.find(timeline);
  return found == timelines_.end() ? nullptr : &found->second.timeline;
}

void Scheduler::Run(Time now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Cancel(deadlines_.begin()->second,
           absl::DeadlineExceededError("the submission's timeout passed before it could start"));
  }
  do {
    while (!to_examine_.empty()) {
      Entry* entry = FindWaiting(to_examine_.front());
      to_examine_.pop_front();
      if (entry != nullptr && queues_.at(entry->submission.queue).waiting.front() == entry) {
        Examine(*entry, now);
      }
    }
  } while (IssueOne(now));
}

Scheduler::Entry* Scheduler::FindWaiting(SubmissionId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.state != Entry::State::kWaiting) return nullptr;
  return &found->second;
}

void Scheduler::Recheck(std::span<const Timeline::Waiter> ids) {
  to_examine_.insert(to_examine_.end(), ids.begin(), ids.end());
}

void Scheduler::Examine(Entry& head, Time now) {
  const Submission& submission = head.submission;
  if (head.prepared && !head.prepared->ok()) {
    End(head, *head.prepared, Report::kInQueueOrder);
    return;
  }
  const Queue& queue = queues_.at(submission.queue);
  // Such work is issued only when its queue has nothing else started.
  const bool held_up = !queue.started.empty() && RunsAlone(queue.started.front()->submission);
  const bool chains = chains_work_ && !head.membership && !held_up;
  bool ready = head.prepared && (chains || queue.started.empty());
  bool chained = !queue.started.empty();
  const bool watching = std::exchange(head.watching, true);
  for (const Point& wait : submission.waits) {
    Timeline& timeline = timelines_[wait.timeline].timeline;
    if (const std::optional<absl::Status> outcome = timeline.Outcome(wait.value)) {
      if (outcome->ok()) continue;
      End(head, *outcome, Report::kInQueueOrder);
      return;
    }
    if (!watching) timeline.AddWaiter(wait.value, submission.id);
    ready = ready && chains && FindPromise(wait);
    chained = true;
  }
  if (!ready) {
    Unrank(head);
  } else if (submission.kind == WorkKind::kNone && !chained) {
    End(head, absl::OkStatus(), Report::kInQueueOrder);
  } else if (!head.rank) {
    head.rank = Rank(-submission.priority, ++times_ready_);
    if (head.membership) {
      batcher_.Add(*head.rank, submission.id, *head.membership, now);
    } else {
      ReadyFor(head).emplace(*head.rank, &head);
    }
  }
}

std::optional<SubmissionId> Scheduler::FindPromise(const Point& wait) {
  const auto& promises = timelines_[wait.timeline].promises;
  const auto first = promises.lower_bound({wait.value, 0});
  if (first == promises.end()) return std::nullopt;
  return first->second;
}

Scheduler::Producers Scheduler::FindProducers(const Entry& head) {
  Producers producers;
  for (const Point& wait : head.submission.waits) {
    if (!timelines_[wait.timeline].timeline.Outcome(wait.value)) {
      producers.push_back(*FindPromise(wait));
    }
  }
  return producers;
}

bool Scheduler::IssueOne(Time now) {
  // Leaders compete with all other work, but only for this turn.
  const std::vector<SubmissionId> leaders = batcher_.FindLeaders(now, !lanes_.computing());
  absl::InlinedVector<std::pair<std::map<Rank, Entry*>*, Rank>, 4> places;
  for (const SubmissionId id : leaders) {
    Entry& leader = entries_.at(id);
    places.emplace_back(&ReadyFor(leader), *leader.rank);
    ReadyFor(leader).emplace(*leader.rank, &leader);
  }
  const bool issued = IssueFirstReady();
  for (const auto& [ready, rank] : places) ready->erase(rank);
  return issued;
}

bool Scheduler::IssueFirstReady() {
  for (const std::map<Rank, Entry*>& ready : ready_) {
    for (const auto& [rank, head] : ready) {
      const std::deque<Entry*>& started = queues_.at(head->submission.queue).started;
      const auto last = std::find_if(started.rbegin(), started.rend(),
                                     [](const Entry* entry) { return entry->ticket.has_value(); });
      const Entry* previous = last == started.rend() ? nullptr : *last;
      const WorkKind kind = head->submission.kind;
      Producers producers = FindProducers(*head);
      if (previous != nullptr) producers.push_back(previous->submission.id);
      const std::optional<uint32_t> lane = lanes_.Choose(
          kind, previous ? std::optional(previous->ticket->lane) : std::nullopt, producers);
      if (lane) {
        if (head->membership && head->state == Entry::State::kWaiting) {
          IssueWithFollowers(*head, *lane);
        } else {
          Issue(*head, *lane, std::move(producers));
        }
        return true;
      }
      // A queue whose own lane is full holds back no other. There are few such: each has work
      // issued.
      if (!lanes_.Choose(kind, std::nullopt, {})) break;
    }
  }
  return false;
}

void Scheduler::Issue(Entry& head, uint32_t lane, Producers producers) {
  const Submission& submission = head.submission;
  std::vector<hal::Ticket> waits;
  for (const SubmissionId id : producers) {
    const Entry& producer = entries_.at(id);
    if (producer.state == Entry::State::kIssued && producer.ticket->lane != lane &&
        std::ranges::find(waits, *producer.ticket) == waits.end()) {
      waits.push_back(*producer.ticket);
    }
  }
  head.producers = std::move(producers);
  MarkIssued(head, owner_.Issue(submission.id, lane, waits));
  lanes_.Add(lane, submission.id);
}

void Scheduler::IssueWithFollowers(Entry& leader, uint32_t lane) {
  const SubmissionId id = leader.submission.id;
  const Policy& policy = *leader.membership->policy;
  Batcher::Batch batch = batcher_.Gather(policy, *leader.rank, policy.max_rows);
  if (batch.members.size() > 1)
    batch = batcher_.Gather(policy, *leader.rank, owner_.Admit(id, batch.rows));
  const hal::Ticket ticket =
      batch.members.size() > 1 ? owner_.IssueBatch(batch, lane) : owner_.Issue(id, lane, {});
  batcher_.Started(policy);
  leader.followers.assign(batch.members.begin() + 1, batch.members.end());
  for (const SubmissionId member : batch.members) MarkIssued(entries_.at(member), ticket);
  lanes_.Add(lane, id);
}

void Scheduler::MarkIssued(Entry& head, hal::Ticket ticket) {
  const Submission& submission = head.submission;
  if (head.state == Entry::State::kPaused) {
    Unrank(head);
  } else {
    Withdraw(head);
    queues_.at(submission.queue).started.push_back(&head);
  }
  head.state = Entry::State::kIssued;
  head.ticket = ticket;
  if (!chains_work_ || RunsAlone(submission)) return;
  for (const Point& signal : submission.signals) {
    TimelineState& state = timelines_[signal.timeline];
    if (state.doomed) continue;
    state.promises.emplace(signal.value, submission.id);
    Recheck(state.timeline.WaitersUpTo(signal.value));
  }
}

// Takes a waiting entry out of everything that refers to waiting entries.
void Scheduler::Withdraw(Entry& entry) {
  const Submission& submission = entry.submission;
  Unrank(entry);
  deadlines_.erase({submission.deadline, submission.id});
  if (entry.watching) {
    for (const Point& wait : submission.waits) {
      timelines_[wait.timeline].timeline.RemoveWaiter(wait.value, submission.id);
    }
  }
  std::list<Entry*>& waiting = queues_.at(submission.queue).waiting;
  waiting.erase(entry.place);
  if (!waiting.empty()) to_examine_.push_back(waiting.front()->submission.id);
}

void Scheduler::Unrank(Entry& entry) {
  if (!entry.rank) return;
  ReadyFor(entry).erase(*entry.rank);
  if (entry.membership && entry.state == Entry::State::kWaiting) {
    batcher_.Remove(*entry.rank, *entry.membership);
  }
  entry.rank.reset();
}

// Ends an entry that the device never sees.
void Scheduler::End(Entry& entry, absl::Status result, Report report) {
  Withdraw(entry);
  entry.state = Entry::State::kEnded;
  entry.result = std::move(result);
  std::deque<Entry*>& started = queues_.at(entry.submission.queue).started;
  const bool held = std::ranges::any_of(started, [&](const Entry* ahead) {
    return report == Report::kInQueueOrder ||
           SignalSameTimeline(ahead->submission, entry.submission);
  });
  if (!held) {
    Finish(entry);
    return;
  }
  started.push_back(&entry);
  for (const Point& signal : entry.submission.signals) timelines_[signal.timeline].doomed = true;
}

// Lanes are polled one after another, so chained work can be seen to end before its producer.
void Scheduler::FinishEnded() {
  auto next = finishing_.begin();
  while (next != finishing_.end()) {
    const auto queue = queues_.find(*next);
    if (queue == queues_.end() || queue->second.started.empty() ||
        queue->second.started.front()->state != Entry::State::kEnded) {
      next = finishing_.erase(next);
      continue;
    }
    Entry& entry = *queue->second.started.front();
    if (std::ranges::any_of(entry.producers, [&](auto id) { return entries_.contains(id); })) {
      ++next;
      continue;
    }
    queue->second.started.pop_front();
    Finish(entry);
    next = finishing_.begin();
  }
}

void Scheduler::Finish(Entry& entry) {
  const Submission& submission = entry.submission;
  const SubmissionId id = submission.id;
  for (const Point& signal : submission.signals) {
    timelines_[signal.timeline].promises.erase({signal.value, id});
    if (entry.result.ok()) {
      Advance(signal.timeline, signal.value);
    } else {
      Fail(signal.timeline, entry.result);
    }
  }
  const Queue& queue = queues_.at(submission.queue);
  if (!queue.waiting.empty()) {
    to_examine_.push_back(queue.waiting.front()->submission.id);
  } else if (queue.started.empty()) {
    queues_.erase(submission.queue);
  }
  owner_.Finish(id, entry.result);
  for (const Points* points : {&submission.waits, &submission.signals}) {
    for (const Point& point : *points) {
      TimelineState& state = timelines_[point.timeline];
      if (--state.uses == 0 && state.forgotten) timelines_.erase(point.timeline);
    }
  }
  entries_.erase(id);
}

std::map<Rank, Scheduler::Entry*>& Scheduler::ReadyFor(const Entry& entry) {
  const WorkKind kind = entry.submission.kind;
  return ready_[kind == WorkKind::kCopy ? 1 : kind == WorkKind::kModel ? 2 : 0];
}

}  // namespace shunter::scheduler
