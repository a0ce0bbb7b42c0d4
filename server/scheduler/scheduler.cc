#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_format.h"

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

Duration ExpectedOf(const Estimates* estimates) {
  return estimates != nullptr ? estimates->alone.value().value_or(Duration()) : Duration();
}

}  // namespace

Scheduler::Scheduler(const hal::Capabilities& capabilities, Owner& owner, const Settings& settings)
    : chains_work_(capabilities.chains_work),
      no_priorities_(settings.no_priorities),
      owner_(owner),
      lanes_(capabilities),
      computing_(capabilities, settings.weights, /*withholds=*/true),
      copying_(capabilities, settings.weights, /*withholds=*/false) {}

void Scheduler::Submit(Submission submission) {
  const SubmissionId id = submission.id;
  for (const Points* points : {&submission.waits, &submission.signals}) {
    for (const Point& point : *points) ++timelines_[point.timeline].uses;
  }
  if (spare_queue_) {
    spare_queue_.key() = submission.queue;
    spare_queue_ = queues_.insert(std::move(spare_queue_)).node;
  }
  Queue& queue = queues_[submission.queue];
  Entry& entry = entries_[id];
  entry.submission = std::move(submission);
  entry.place = queue.waiting.insert(queue.waiting.end(), &entry);
  to_examine_.push_back(id);
  SetExpiry(entry);
  if (no_priorities_) return;
  entry.priority = entry.submission.priority;
  Inherit(entry);
}

void Scheduler::Prepared(SubmissionId id, absl::Status status,
                         std::shared_ptr<const Membership> membership, Estimates* estimates) {
  if (Entry* entry = FindWaiting(id)) {
    entry->estimates = estimates;
    SetExpiry(*entry);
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

bool Scheduler::Due(SubmissionId id) const {
  const Entry& entry = entries_.at(id);
  if (entry.state != Entry::State::kWaiting) return true;
  const Queue& queue = queues_.at(entry.submission.queue);
  return queue.waiting.front() == &entry && queue.started.empty() &&
         std::ranges::all_of(entry.submission.waits, [&](const Point& wait) {
           return Find(wait.timeline)->Outcome(wait.value).has_value();
         });
}

void Scheduler::Shelve(SubmissionId id) {
  Entry* entry = FindWaiting(id);
  if (entry == nullptr) return;
  Unrank(*entry);
  entry->prepared.reset();
  entry->membership = nullptr;
  entry->estimates = nullptr;
  entry->submission.in_steps = false;
  if (entry->submission.kind == WorkKind::kModel) entry->submission.kind = WorkKind::kCompute;
  entry->shelved = true;
  to_examine_.push_back(id);
}

bool Scheduler::Pause(hal::Ticket ticket, Time now) {
  Entry& entry = entries_.at(TakeEnded({ticket}, now));
  entry.state = Entry::State::kPaused;
  entry.ticket.reset();
  if (entry.result.ok()) return true;
  Conclude(entry.submission.id, entry.result);
  return false;
}

void Scheduler::Resume(SubmissionId id) { MakeReady(entries_.at(id)); }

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

void Scheduler::Doom(SubmissionId id, absl::Status cause) {
  Entry* entry = FindWaiting(id);
  if (entry == nullptr) return;
  Unrank(*entry);
  entry->result.Update(std::move(cause));
  to_examine_.push_back(id);
}

void Scheduler::Complete(const hal::Completion& completion, Time now,
                         std::span<const absl::Status> each) {
  Entry& leader = entries_.at(TakeEnded(completion, now));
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
  SetTime(now);
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Expire(entries_.at(deadlines_.begin()->second));
  }
  do {
    while (!to_examine_.empty()) {
      Entry* entry = FindWaiting(to_examine_.front());
      to_examine_.pop_front();
      if (entry != nullptr && queues_.at(entry->submission.queue).waiting.front() == entry) {
        Examine(*entry);
      }
    }
  } while (IssueOne());
}

void Scheduler::SetTime(Time now) {
  now_ = now;
  computing_.Advance(now);
  copying_.Advance(now);
}

void Scheduler::SetExpiry(Entry& entry) {
  const Submission& submission = entry.submission;
  const Time expires = std::min(
      submission.deadline,
      submission.end_by == kNever ? kNever : submission.end_by - ExpectedOf(entry.estimates));
  if (expires == entry.expires) return;
  deadlines_.erase({std::exchange(entry.expires, expires), submission.id});
  deadlines_.emplace(expires, submission.id);
}

void Scheduler::Expire(Entry& entry) {
  std::string cause = "the submission's deadline passed before it could start";
  if (entry.submission.deadline <= now_) {
    cause = "the submission's timeout passed before it could start";
  } else if (entry.submission.end_by > now_) {
    using Milliseconds = std::chrono::duration<double, std::milli>;
    cause = absl::StrFormat(
        "the submission cannot be expected to end by its deadline, which is %.3f ms away: it takes "
        "about %.3f ms once it starts",
        Milliseconds(entry.submission.end_by - now_).count(),
        Milliseconds(ExpectedOf(entry.estimates)).count());
    if (entry.estimates != nullptr) entry.estimates->alone.NoteRefusal();
  }
  End(entry, absl::DeadlineExceededError(cause), Report::kPromptly);
}

SubmissionId Scheduler::TakeEnded(const hal::Completion& completion, Time now) {
  SetTime(now);
  const uint32_t lane = completion.ticket.lane;
  (lane == lanes_.copy_lane() ? copying_ : computing_).Ended(lane, completion.status.ok());
  return lanes_.TakeOldest(lane);
}

Scheduler::Entry* Scheduler::FindWaiting(SubmissionId id) {
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.state != Entry::State::kWaiting) return nullptr;
  return &found->second;
}

void Scheduler::Recheck(std::span<const Timeline::Waiter> ids) {
  to_examine_.insert(to_examine_.end(), ids.begin(), ids.end());
}

void Scheduler::Examine(Entry& head) {
  const Submission& submission = head.submission;
  if (!head.result.ok() || (head.prepared && !head.prepared->ok())) {
    End(head, head.result.ok() ? *head.prepared : head.result, Report::kInQueueOrder);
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
  if (head.shelved && Due(submission.id)) {
    head.shelved = false;
    owner_.Unshelve(submission.id);
  }
  if (!ready) {
    Unrank(head);
  } else if (submission.kind == WorkKind::kNone && !chained) {
    End(head, absl::OkStatus(), Report::kInQueueOrder);
  } else if (!head.rank) {
    MakeReady(head);
  }
}

void Scheduler::MakeReady(Entry& entry) {
  const uint32_t tenant = no_priorities_ ? 0 : entry.submission.tenant;
  if (!entry.rank) ++ready_;
  entry.submission.ready = std::min(entry.submission.ready, now_);
  entry.rank = Rank(-entry.priority, ++times_ready_);
  entry.party = &ArbiterOf(entry).Join(entry.priority, tenant);
  if (entry.membership && entry.state == Entry::State::kWaiting) {
    batcher_.Add(*entry.rank, tenant, entry.submission.id, *entry.membership, now_);
  } else {
    Enlist(entry, Batcher::Role::kLeader);
  }
}

void Scheduler::Enlist(Entry& entry, Batcher::Role role) {
  using enum Arbiter::List;
  const uint64_t order = std::get<1>(*entry.rank);
  if (entry.list != nullptr) std::exchange(entry.list, nullptr)->erase(order);
  if (role == Batcher::Role::kNone) return;
  const Arbiter::List prompt = entry.submission.kind == WorkKind::kModel ? kModelLanes : kLanes;
  entry.list = &entry.party->list(role == Batcher::Role::kLeader ? prompt : kPatient);
  (*entry.list)[order] = {entry.submission.id,
                          entry.estimates != nullptr ? &entry.estimates->alone : nullptr};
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

bool Scheduler::IssueOne() {
  batcher_.Review(now_,
                  [this](SubmissionId id, Batcher::Role role) { Enlist(entries_.at(id), role); });
  const auto take = [this](SubmissionId id, Arbiter::Terms terms) { return Take(id, terms); };
  return computing_.Offer(take) || copying_.Offer(take);
}

Arbiter::Answer Scheduler::Take(SubmissionId id, Arbiter::Terms terms) {
  Entry& head = entries_.at(id);
  const Submission& submission = head.submission;
  const std::deque<Entry*>& started = queues_.at(submission.queue).started;
  const auto last = std::find_if(started.rbegin(), started.rend(),
                                 [](const Entry* entry) { return entry->ticket.has_value(); });
  const Entry* previous = last == started.rend() ? nullptr : *last;
  Producers producers = FindProducers(head);
  if (previous != nullptr) producers.push_back(previous->submission.id);
  // There is one copy lane, and urgent copies must not stand in it behind lower compute work.
  const auto computes = [&](SubmissionId producer) {
    const Entry& entry = entries_.at(producer);
    return entry.state == Entry::State::kIssued && entry.submission.kind != WorkKind::kCopy;
  };
  if (terms.yields && submission.kind == WorkKind::kCopy &&
      std::ranges::any_of(producers, computes)) {
    return Arbiter::Answer::kNotThisOne;
  }
  const std::optional<uint32_t> lane =
      lanes_.Choose(submission.kind, terms.urgent,
                    previous ? std::optional(previous->ticket->lane) : std::nullopt, producers);
  if (!lane) {
    // A queue whose own lane is full holds back no other. There are few such: each has work issued.
    const bool room = lanes_.Choose(submission.kind, terms.urgent, std::nullopt, {}).has_value();
    return room ? Arbiter::Answer::kNotThisOne : Arbiter::Answer::kNoRoom;
  }
  const bool starts = head.state == Entry::State::kWaiting;
  if (starts && submission.end_by != kNever &&
      now_ + computing_.Backlog(*lane) + ExpectedOf(head.estimates) > submission.end_by) {
    Expire(head);
  } else if (starts && head.membership) {
    IssueWithFollowers(head, *lane, terms);
  } else {
    Issue(head, *lane, std::move(producers), terms);
  }
  return Arbiter::Answer::kTaken;
}

void Scheduler::Issue(Entry& head, uint32_t lane, Producers producers, Arbiter::Terms terms) {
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
  Occupy(lane, head, *head.party, head.estimates != nullptr ? &head.estimates->alone : nullptr,
         terms.yields);
  MarkIssued(head, owner_.Issue(submission.id, lane, waits));
}

void Scheduler::IssueWithFollowers(Entry& leader, uint32_t lane, Arbiter::Terms terms) {
  const SubmissionId id = leader.submission.id;
  const Policy& policy = *leader.membership->policy;
  Batcher::Batch batch = batcher_.Gather(policy, *leader.rank, policy.max_rows);
  if (batch.members.size() > 1)
    batch = batcher_.Gather(policy, *leader.rank, owner_.Admit(id, batch.rows));
  Estimate* estimate = nullptr;
  if (Estimates* all = leader.estimates) {
    estimate = batch.members.size() > 1 ? &all->batches[std::bit_ceil(batch.rows)] : &all->alone;
  }
  // Mates come in order of rank, and the first outranks a leader only if that one was starved.
  const Entry& mate = entries_.at(batch.members[batch.members.size() > 1 ? 1 : 0]);
  const bool outranked = mate.priority > leader.priority;
  Occupy(lane, leader, *(outranked ? mate : leader).party, estimate, terms.yields && !outranked);
  const hal::Ticket ticket =
      batch.members.size() > 1 ? owner_.IssueBatch(batch, lane) : owner_.Issue(id, lane, {});
  batcher_.Started(policy);
  leader.followers.assign(batch.members.begin() + 1, batch.members.end());
  for (const SubmissionId member : batch.members) MarkIssued(entries_.at(member), ticket);
}

void Scheduler::Occupy(uint32_t lane, const Entry& entry, Arbiter::Party& party, Estimate* estimate,
                       bool yields) {
  lanes_.Add(lane, entry.submission.id);
  ArbiterOf(entry).Started(lane, party, estimate);
  if (yields) {
    owner_.Yield(estimate != nullptr ? estimate->value().value_or(Duration()) : Duration());
  } else if (yielding_) {
    owner_.Yield(std::nullopt);
  }
  yielding_ = yields;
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
  deadlines_.erase({entry.expires, submission.id});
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
  Enlist(entry, Batcher::Role::kNone);
  ArbiterOf(entry).Leave(*std::exchange(entry.party, nullptr));
  if (entry.membership && entry.state == Entry::State::kWaiting) {
    batcher_.Remove(*entry.rank, *entry.membership);
  }
  entry.rank.reset();
  --ready_;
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
    spare_queue_ = queues_.extract(submission.queue);
  }
  owner_.Finish(id, entry.result);
  if (lending_) Deregister(entry);
  for (const Points* points : {&submission.waits, &submission.signals}) {
    for (const Point& point : *points) {
      TimelineState& state = timelines_[point.timeline];
      if (--state.uses == 0 && state.forgotten) timelines_.erase(point.timeline);
    }
  }
  entries_.erase(id);
}

}  // namespace shunter::scheduler
