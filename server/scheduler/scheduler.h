// Decides what goes to one device, on which lane, and when. It has no threads, no I/O, no clock and
// no driver: its owner feeds it events and calls Run.
//
// A submission moves through these states:
//
//               paused ──────┐
//                ▲  ▼        ▼
//   waiting ──► issued ──► ended ──► finished
//      └──── fails ──────────┘
//
// - Waiting: only the head of a queue is looked at. It is ready once it is prepared and each wait
//   is reached or, on a device that chains work, promised by work already issued. So the device
//   never holds work that needs a further submission to finish. A call whose module has a policy
//   is never chained, since it would hold up its batch; when ready it goes to the batcher.
//   Work on a model lane or in steps can fail, so it promises nothing, and its queue waits for it.
//   The arbiter chooses among ready work, by the priority that each has or has inherited.
// - Issued: it runs to its end; cancellation and deadlines no longer apply.
// - Paused: work in steps is between two of them. It holds no lane, competes afresh for its next,
//   and can be cancelled.
// - Ended: its result is known, but is held back until the issued work ahead of it has finished.
//   That keeps a failure from spoiling the lower timeline values which that work is about to reach.
// - Finished: its signals are raised or failed, and the owner is told.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "backends/hal/device.h"
#include "base/clock.h"
#include "base/timeline.h"
#include "server/scheduler/arbiter.h"
#include "server/scheduler/batcher.h"
#include "server/scheduler/estimate.h"
#include "server/scheduler/lanes.h"
#include "server/scheduler/submission.h"

namespace shunter::scheduler {

class Scheduler {
 public:
  // Called from Run, Cancel, Complete, Pause and Conclude. It must not call back into the
  // scheduler.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual hal::Ticket Issue(SubmissionId id, uint32_t lane,
                              std::span<const hal::Ticket> waits) = 0;
    // As hal::Device::YieldWork, for the work that is issued next.
    virtual void Yield(std::optional<Duration> expected) = 0;
    // How many of `rows` a batch that `leader` heads can have now.
    virtual uint32_t Admit(SubmissionId leader, uint32_t rows) = 0;
    // Two or more calls as one piece of work, which waits for nothing.
    virtual hal::Ticket IssueBatch(const Batcher::Batch& batch, uint32_t lane) = 0;
    // A shelved submission is due, and is to be prepared again.
    virtual void Unshelve(SubmissionId /*id*/) {}
    // Once for every submission.
    virtual void Finish(SubmissionId id, const absl::Status& status) = 0;
  };

  struct Settings {
    // Every submission is taken to have priority 0 and tenant 0.
    bool no_priorities = false;
    // By tenant. One that is absent or 0 is 1.
    std::vector<uint32_t> weights;
  };

  Scheduler(const hal::Capabilities& capabilities, Owner& owner, const Settings& settings);

  // Takes its place in its queue, where it stays until Prepared. The id must not be in use.
  void Submit(Submission submission);

  // Its work can now be issued or, if `status` is not OK, never can. Ignored once it has failed.
  // The scheduler keeps `estimates` up to date, and they last until Finish.
  void Prepared(SubmissionId id, absl::Status status,
                std::shared_ptr<const Membership> membership = nullptr,
                Estimates* estimates = nullptr);

  // As Prepared, for work that Issue gives to the device a step at a time, with no waits. It is
  // one of its policy's instances from its first step to its last, and has no key.
  void PreparedInSteps(SubmissionId id, std::shared_ptr<const Membership> membership);

  // Whether it has started, or has nothing to wait for but its preparation and a lane.
  bool Due(SubmissionId id) const;
  // Takes back Prepared from a waiting submission, until it is due.
  void Shelve(SubmissionId id);

  // In place of Complete, for a step that has ended well and is not the last. Returns false if the
  // submission has been cancelled. Otherwise the owner goes on to call Resume or Conclude.
  bool Pause(hal::Ticket ticket, Time now);
  void Resume(SubmissionId id);
  void Conclude(SubmissionId id, absl::Status result);

  // Fails a waiting submission, wherever it is in its queue, and work in steps before its next.
  // Ignored for any other.
  void Cancel(SubmissionId id, absl::Status cause);

  // Fails a waiting submission when its turn comes, however it has been or will be prepared. So
  // the work ahead of it still raises their timelines. Ignored for any other.
  void Doom(SubmissionId id, absl::Status cause);

  // Issued work has ended. If `each` is given, it has the status of each member of the batch.
  void Complete(const hal::Completion& completion, Time now,
                std::span<const absl::Status> each = {});

  // News of a timeline from outside this device. Timelines exist from their first mention.
  void Advance(TimelineId timeline, uint64_t value);
  void Fail(TimelineId timeline, absl::Status cause);
  // As Advance, from the timeline's owner, whose word stands even if this copy has failed since.
  void Confirm(TimelineId timeline, uint64_t value);
  // It goes once no unfinished submission names it.
  void Forget(TimelineId timeline);
  const Timeline* Find(TimelineId timeline) const;

  // Expires deadlines, and issues all that is ready and has room. Call it after the events above.
  void Run(Time now);

  // When Run must next be called, even if nothing happens.
  Time next_deadline() const {
    return std::min({batcher_.next_deadline(), computing_.next_deadline(),
                     deadlines_.empty() ? kNever : deadlines_.begin()->first});
  }
  bool device_busy() const { return lanes_.busy(); }
  // Until the owner's Finish for it returns.
  const Submission& SubmissionOf(SubmissionId id) const { return entries_.at(id).submission; }
  size_t unfinished() const { return entries_.size(); }
  // Those that wait only for a lane or a batch.
  size_t ready() const { return ready_; }

 private:
  using Producers = absl::InlinedVector<SubmissionId, 2>;

  struct Entry {
    enum class State { kWaiting, kIssued, kPaused, kEnded };

    Submission submission;
    State state = State::kWaiting;
    std::optional<absl::Status> prepared;
    std::list<Entry*>::iterator place;
    bool watching = false;
    bool shelved = false;
    // Its own, or the highest that it has been lent.
    int32_t priority = 0;
    // These two are set while it is ready, and the third while the arbiter can choose it.
    std::optional<Rank> rank;
    Arbiter::Party* party = nullptr;
    Arbiter::Candidates* list = nullptr;
    Estimates* estimates = nullptr;
    // It fails if it is still waiting then.
    Time expires = kNever;
    std::optional<hal::Ticket> ticket;
    // The issued work that it was chained behind.
    Producers producers;
    std::shared_ptr<const Membership> membership;
    // If it heads a batch, the other members.
    std::vector<SubmissionId> followers;
    // While it waits, the cause of any Doom. For an issued step, that of any cancellation.
    absl::Status result;
  };

  // Exists only while it holds something.
  struct Queue {
    std::list<Entry*> waiting;
    // Issued and ended entries, which finish in this order.
    std::deque<Entry*> started;
  };

  struct TimelineState {
    Timeline timeline;
    // The values that issued work will signal.
    std::set<std::pair<uint64_t, SubmissionId>> promises;
    // Set by an ended submission that will fail it: later promises are not to be trusted.
    bool doomed = false;
    // How often unfinished submissions name it.
    size_t uses = 0;
    bool forgotten = false;
    // The values that unfinished submissions wait for and signal. Kept only while `lending_`.
    std::set<std::pair<uint64_t, SubmissionId>> waiters;
    std::set<std::pair<uint64_t, SubmissionId>> signallers;
  };

  enum class Report { kInQueueOrder, kPromptly };

  Entry* FindWaiting(SubmissionId id);
  void Recheck(std::span<const Timeline::Waiter> ids);
  void Examine(Entry& head);
  std::optional<SubmissionId> FindPromise(const Point& wait);
  Producers FindProducers(const Entry& head);
  void SetTime(Time now);
  void MakeReady(Entry& entry);
  void Enlist(Entry& entry, Batcher::Role role);
  void SetExpiry(Entry& entry);
  void Expire(Entry& entry);
  SubmissionId TakeEnded(const hal::Completion& completion, Time now);
  bool IssueOne();
  Arbiter::Answer Take(SubmissionId id, Arbiter::Terms terms);
  void Issue(Entry& head, uint32_t lane, Producers producers, Arbiter::Terms terms);
  void IssueWithFollowers(Entry& leader, uint32_t lane, Arbiter::Terms terms);
  void Occupy(uint32_t lane, const Entry& entry, Arbiter::Party& party, Estimate* estimate,
              bool yields);
  void MarkIssued(Entry& head, hal::Ticket ticket);
  void Withdraw(Entry& entry);
  void Unrank(Entry& entry);
  void End(Entry& entry, absl::Status result, Report report);
  void FinishEnded();
  void Finish(Entry& entry);
  Arbiter& ArbiterOf(const Entry& entry) {
    return entry.submission.kind == WorkKind::kCopy ? copying_ : computing_;
  }

  // In inheritance.cc.
  void Inherit(Entry& entry);
  void Register(const Entry& entry);
  void Deregister(const Entry& entry);
  void Lend(Entry& lender);

  const bool chains_work_;
  const bool no_priorities_;
  Owner& owner_;
  Lanes lanes_;
  Batcher batcher_;
  Arbiter computing_;
  Arbiter copying_;
  absl::node_hash_map<SubmissionId, Entry> entries_;
  absl::node_hash_map<QueueId, Queue> queues_;
  // Empty. A client that waits for each call would otherwise pay to make a queue each time.
  decltype(queues_)::node_type spare_queue_;
  absl::node_hash_map<TimelineId, TimelineState> timelines_;
  // Entries whose readiness may have changed.
  std::deque<SubmissionId> to_examine_;
  uint64_t times_ready_ = 0;
  size_t ready_ = 0;
  // The queues whose first started entry has ended.
  std::set<QueueId> finishing_;
  std::set<std::pair<Time, SubmissionId>> deadlines_;
  // Nothing can be lent until two priorities have been seen.
  std::optional<int32_t> only_priority_;
  bool lending_ = false;
  // The owner was last told that work yields.
  bool yielding_ = false;
  Time now_;
};

}  // namespace shunter::scheduler
