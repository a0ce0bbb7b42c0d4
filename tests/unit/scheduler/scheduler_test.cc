#include "tests/unit/scheduler/rig.h"

namespace shunter::scheduler {
namespace {

using absl::StatusCode;
using std::chrono::milliseconds;
using test::Fails;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr TimelineId kFirst = 101;
constexpr TimelineId kSecond = 102;
constexpr TimelineId kNeverSignalled = 103;

struct Script : Rig {
  using Rig::Rig;

  // Compute work, unless it says that it is a copy.
  void Add(Submission submission, absl::Status prepared = absl::OkStatus()) {
    if (submission.kind == WorkKind::kNone) submission.kind = WorkKind::kCompute;
    const SubmissionId id = submission.id;
    scheduler.Submit(std::move(submission));
    scheduler.Prepared(id, std::move(prepared));
    Step();
  }

  void End(SubmissionId id, absl::Status status = absl::OkStatus()) {
    device.End(tickets.at(id), std::move(status));
    Step();
  }

  void Cancel(SubmissionId id) {
    scheduler.Cancel(id, absl::CancelledError("no"));
    Step();
  }
};

TEST(Scheduler, QueuesRunSideBySideAndCopiesHaveTheirOwnLane) {
  Script rig(fake::kPlain);
  rig.Add({.id = 1, .queue = 1});
  rig.Add({.id = 2, .queue = 2});
  rig.Add({.id = 3, .queue = 3});
  rig.Add({.id = 4, .queue = 4, .kind = WorkKind::kCopy});
  EXPECT_THAT(rig.issued, ElementsAre(1, 2, 4));
  EXPECT_EQ(rig.tickets[4].lane, 2);
  rig.End(2);
  EXPECT_EQ(rig.tickets.at(3).lane, rig.tickets[2].lane);
}

TEST(Scheduler, UnpreparedWorkHoldsItsQueueAlone) {
  Script rig(fake::kChaining);
  rig.scheduler.Submit({.id = 1, .queue = 1, .kind = WorkKind::kCompute});
  rig.Add({.id = 2, .queue = 1});
  rig.Add({.id = 3, .queue = 2});
  EXPECT_THAT(rig.issued, ElementsAre(3));
  rig.scheduler.Prepared(1, absl::OkStatus());
  rig.Step();
  EXPECT_THAT(rig.issued, ElementsAre(3, 1, 2));
}

TEST(Scheduler, WaitBeforeSignalStaysOnTheHostUntilItsProducerIsIssued) {
  Script rig(fake::kChaining);
  rig.Add({.id = 1, .queue = 1, .waits = {{kFirst, 5}}});
  EXPECT_THAT(rig.issued, IsEmpty());
  rig.Add({.id = 2, .queue = 2, .signals = {{kFirst, 4}}});
  EXPECT_THAT(rig.issued, ElementsAre(2));
  rig.Add({.id = 3, .queue = 2, .signals = {{kFirst, 6}}});
  EXPECT_THAT(rig.issued, ElementsAre(2, 3, 1));
  rig.End(2);
  EXPECT_THAT(rig.device.Runnable(), ElementsAre(rig.tickets[3]));
}

TEST(Scheduler, DeviceThatCannotChainWaitsForTheProducerToEnd) {
  Script rig(fake::kPlain);
  rig.Add({.id = 1, .queue = 1, .signals = {{kFirst, 1}}});
  rig.Add({.id = 2, .queue = 2, .waits = {{kFirst, 1}}});
  EXPECT_THAT(rig.issued, ElementsAre(1));
  rig.End(1);
  EXPECT_THAT(rig.issued, ElementsAre(1, 2));
}

TEST(Scheduler, ChainedWorkFinishesAfterItsProducerWhateverThePollOrder) {
  Script rig(fake::kChaining);
  rig.Add({.id = 1, .queue = 1, .kind = WorkKind::kCopy, .signals = {{kFirst, 1}}});
  rig.Add({.id = 2, .queue = 2, .waits = {{kFirst, 1}}});
  rig.device.End(rig.tickets[1]);
  rig.End(2);
  EXPECT_THAT(rig.finished, ElementsAre(1, 2));
}

TEST(Scheduler, ChainThatHopsBetweenQueuesKeepsToOneLane) {
  Script rig(fake::kChaining);
  for (SubmissionId id = 1; id <= 20; ++id) {
    rig.Add(
        {.id = id, .queue = 1 + id % 2, .waits = {{kFirst, id - 1}}, .signals = {{kFirst, id}}});
  }
  for (SubmissionId id = 1; id <= 20; ++id) {
    EXPECT_EQ(rig.tickets.at(id).lane, 0);
    rig.End(id);
  }
}

TEST(Scheduler, ProducerLeavesTheLaneToItsConsumerSoThatTheyOverlap) {
  Script rig(fake::kChaining);
  rig.Add({.id = 1, .queue = 1, .signals = {{kFirst, 1}}});
  rig.Add({.id = 2, .queue = 2, .waits = {{kFirst, 1}}});
  rig.Add({.id = 3, .queue = 1, .signals = {{kFirst, 2}}});
  rig.Add({.id = 4, .queue = 2, .waits = {{kFirst, 2}}});
  rig.End(1);
  EXPECT_THAT(rig.device.Runnable(), ElementsAre(rig.tickets[2], rig.tickets[3]));
  EXPECT_EQ(rig.tickets.at(4).lane, rig.tickets[2].lane);
}

TEST(Scheduler, LaneHoldsABoundedAmountOfWork) {
  Script rig(fake::kChaining);
  for (SubmissionId id = 1; id <= 20; ++id) rig.Add({.id = id, .queue = 1});
  EXPECT_EQ(rig.issued.size(), Lanes::kChainedDepth);
  rig.Add({.id = 21, .queue = 2});
  EXPECT_EQ(rig.issued.back(), 21);
}

TEST(Scheduler, HigherPriorityGoesFirstAndEqualsKeepTheirOrder) {
  Script rig({.compute_lanes = 1});
  rig.Add({.id = 1, .queue = 1});
  rig.Add({.id = 2, .queue = 2, .priority = -5});
  rig.Add({.id = 3, .queue = 3});
  rig.Add({.id = 4, .queue = 4, .priority = 7});
  rig.Add({.id = 5, .queue = 5});
  for (size_t i = 0; i < 5; ++i) rig.End(rig.issued.at(i));
  EXPECT_THAT(rig.issued, ElementsAre(1, 4, 3, 5, 2));
}

TEST(Scheduler, FailedTimelineStopsDependantsWithTheFirstCause) {
  Script rig(fake::kPlain);
  rig.Add({.id = 1, .queue = 1, .signals = {{kFirst, 1}}});
  rig.Add({.id = 2, .queue = 1, .signals = {{kFirst, 2}}});
  rig.Add({.id = 3, .queue = 2, .waits = {{kFirst, 2}}, .signals = {{kSecond, 1}}});
  rig.Add({.id = 4, .queue = 3, .waits = {{kSecond, 1}}});
  rig.End(1);
  rig.End(2, absl::InternalError("kernel"));
  rig.scheduler.Fail(kFirst, absl::AbortedError("later"));
  rig.Add({.id = 5, .queue = 2, .waits = {{kFirst, 9}}});
  rig.Add({.id = 6, .queue = 2, .waits = {{kFirst, 1}}});
  for (const SubmissionId id : {2, 3, 4, 5}) {
    EXPECT_TRUE(Fails(rig.results.at(id), StatusCode::kInternal, "kernel"));
  }
  EXPECT_THAT(rig.issued, ElementsAre(1, 2, 6));
}

TEST(Scheduler, InvalidWorkDoesNotSpoilTheValuesBeforeIt) {
  Script rig(fake::kChaining);
  rig.Add({.id = 1, .queue = 1, .signals = {{kFirst, 1}}});
  rig.Add({.id = 2, .queue = 1, .signals = {{kFirst, 2}}}, absl::InvalidArgumentError("bad"));
  rig.Add({.id = 3, .queue = 1, .signals = {{kFirst, 3}}});
  rig.Add({.id = 4, .queue = 2, .waits = {{kFirst, 3}}});
  EXPECT_THAT(rig.finished, IsEmpty());
  rig.End(1);
  rig.Add({.id = 5, .queue = 3, .waits = {{kFirst, 1}}});
  EXPECT_THAT(rig.issued, ElementsAre(1, 3, 5));
  EXPECT_TRUE(Fails(rig.results.at(4), StatusCode::kInvalidArgument, "bad"));
}

TEST(Scheduler, DeadlineFailsOnlyWorkThatIsNotIssued) {
  Script rig(fake::kPlain);
  const Time deadline = rig.now + milliseconds(10);
  rig.Add({.id = 1, .queue = 1, .deadline = deadline});
  rig.Add({.id = 2, .queue = 1, .signals = {{kFirst, 1}}, .deadline = deadline});
  rig.Add({.id = 3, .queue = 2, .waits = {{kFirst, 1}}});
  EXPECT_EQ(rig.scheduler.next_deadline(), deadline);
  rig.now = deadline - Duration(1);
  rig.Step();
  EXPECT_THAT(rig.finished, IsEmpty());
  rig.now = deadline;
  rig.Step();
  EXPECT_THAT(rig.finished, ElementsAre(2, 3));
  EXPECT_TRUE(Fails(rig.results[3], StatusCode::kDeadlineExceeded));
  EXPECT_EQ(rig.scheduler.next_deadline(), kNever);
  rig.End(1);
  EXPECT_OK(rig.results.at(1));
}

TEST(Scheduler, CancellingAStuckHeadFreesItsQueue) {
  Script rig(fake::kChaining);
  rig.Add({.id = 1, .queue = 1, .waits = {{kNeverSignalled, 1}}});
  rig.Add({.id = 2, .queue = 1});
  rig.Add({.id = 3, .queue = 1});
  rig.Cancel(2);
  EXPECT_THAT(rig.finished, ElementsAre(2));
  rig.Cancel(1);
  rig.Cancel(3);
  rig.Cancel(77);
  rig.End(3);
  EXPECT_THAT(rig.finished, ElementsAre(2, 1, 3));
  EXPECT_OK(rig.results[3]);
  EXPECT_EQ(rig.scheduler.unfinished(), 0);
}

TEST(Scheduler, LongChainOfFailuresUsesNoDeepStack) {
  constexpr SubmissionId kLength = 20'000;
  Script rig(fake::kPlain);
  for (SubmissionId id = 1; id <= kLength; ++id) {
    rig.Add({.id = id, .queue = id, .waits = {{id, 1}}, .signals = {{id + 1, 1}}});
  }
  rig.scheduler.Fail(1, absl::AbortedError("root"));
  rig.Step();
  EXPECT_TRUE(Fails(rig.results.at(kLength), StatusCode::kAborted, "root"));
}

// Submission 1 is in steps and signals kFirst, and 2 and 3 come after it. Its first step is issued.
struct InSteps : Script {
  InSteps() : Script(fake::kChaining) {
    scheduler.Submit({.id = 1, .queue = 1, .kind = WorkKind::kCompute, .signals = {{kFirst, 1}}});
    scheduler.PreparedInSteps(1, membership);
    Add({.id = 2, .queue = 1});
    Add({.id = 3, .queue = 2, .waits = {{kFirst, 1}}});
  }

  bool Pause() {
    const hal::Ticket ticket = tickets.extract(1).mapped();
    device.End(ticket);
    std::vector<hal::Completion> completions;
    device.Poll(completions);
    return scheduler.Pause(ticket, now);
  }

  const std::shared_ptr<Membership> membership =
      std::make_shared<Membership>(std::make_shared<Policy>());
};

TEST(Scheduler, WorkInStepsHoldsUpItsDependantsButNoLane) {
  InSteps rig;
  ASSERT_TRUE(rig.Pause());
  rig.Step();
  EXPECT_FALSE(rig.scheduler.device_busy());
  rig.scheduler.Resume(1);
  rig.Step();
  EXPECT_THAT(rig.issued, ElementsAre(1, 1));
  rig.End(1);
  EXPECT_OK(rig.results.at(1));
  EXPECT_THAT(rig.issued, testing::UnorderedElementsAre(1, 1, 2, 3));
}

TEST(Scheduler, WorkInStepsIsAnInstanceUntilItEnds) {
  InSteps rig;
  rig.scheduler.Submit({.id = 4, .queue = 4, .kind = WorkKind::kCompute});
  rig.scheduler.PreparedInSteps(4, rig.membership);
  ASSERT_TRUE(rig.Pause());
  rig.Step();
  EXPECT_THAT(rig.issued, ElementsAre(1));
  rig.scheduler.Conclude(1, absl::OkStatus());
  rig.Step();
  EXPECT_THAT(rig.issued, testing::Contains(4));
}

TEST(Scheduler, WorkInStepsCanBeCancelledInAStepOrBetweenTwo) {
  for (int moment = 0; moment < 3; ++moment) {
    InSteps rig;
    if (moment == 0) rig.scheduler.Cancel(1, absl::CancelledError("no"));
    EXPECT_THAT(rig.results, IsEmpty());
    EXPECT_EQ(rig.Pause(), moment > 0);
    if (moment == 2) rig.scheduler.Resume(1);
    rig.Cancel(1);
    EXPECT_TRUE(Fails(rig.results.at(1), StatusCode::kCancelled, "no"));
    EXPECT_TRUE(Fails(rig.results.at(3), StatusCode::kCancelled, "no"));
    EXPECT_THAT(rig.issued, ElementsAre(1, 2));
  }
}

}  // namespace
}  // namespace shunter::scheduler
