#include <random>

#include "tests/unit/scheduler/rig.h"

namespace shunter::scheduler {
namespace {

using absl::StatusCode;
using std::chrono::milliseconds;
using test::Fails;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr TimelineId kTimeline = 1000;

struct Calls : Rig {
  Calls(const hal::Capabilities& capabilities, const Policy& given)
      : Rig(capabilities), policy(std::make_shared<Policy>(given)) {}

  // On a queue of its own, unless it names one.
  void Add(Submission submission, uint32_t rows = 1, const std::string& key = "same") {
    const SubmissionId id = submission.id;
    submission.kind = WorkKind::kCompute;
    if (submission.queue == 0) submission.queue = 100 + id;
    scheduler.Submit(std::move(submission));
    scheduler.Prepared(id, absl::OkStatus(), std::make_shared<Membership>(policy, key, rows));
    Step();
  }

  // Of a module with no policy.
  void AddOther(Submission submission) {
    const SubmissionId id = submission.id;
    submission.kind = WorkKind::kCompute;
    submission.queue = 100 + id;
    scheduler.Submit(std::move(submission));
    scheduler.Prepared(id, absl::OkStatus());
    Step();
  }

  void End(SubmissionId id) {
    device.End(tickets.at(id));
    Step();
  }

  std::shared_ptr<const Policy> policy;
};

class BatcherTest : public testing::TestWithParam<hal::Capabilities> {
 protected:
  Calls rig_{GetParam(), {.max_rows = 4, .enough_rows = 3, .delay = milliseconds(10)}};
};

INSTANTIATE_TEST_SUITE_P(Devices, BatcherTest, testing::Values(fake::kChaining, fake::kPlain));

TEST_P(BatcherTest, IdleDeviceTakesACallAtOnceAndThoseBehindItRunAsOne) {
  for (const SubmissionId id : {1, 2, 3}) rig_.Add({.id = id});
  EXPECT_THAT(rig_.issued, ElementsAre(1));
  rig_.End(1);
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(2, 3)));
  rig_.End(2);
  EXPECT_THAT(rig_.finished, ElementsAre(1, 2, 3));
}

TEST_P(BatcherTest, BatchTakesOnlyItsOwnKeyAndNoMoreThanItsRows) {
  rig_.Add({.id = 1});
  rig_.Add({.id = 2}, 2);
  rig_.Add({.id = 3}, 1, "other");
  rig_.Add({.id = 4}, 0, "");
  rig_.Add({.id = 5}, 1);
  rig_.Add({.id = 6}, 2);
  for (const SubmissionId id : {1, 2, 3, 4, 6}) rig_.End(id);
  EXPECT_THAT(rig_.issued, ElementsAre(1, 2, 3, 4, 6));
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(2, 5)));
}

TEST_P(BatcherTest, BusyDeviceHoldsABatchForTheDelayAtMost) {
  rig_.AddOther({.id = 1});
  rig_.Add({.id = 2});
  rig_.now += milliseconds(9);
  rig_.Add({.id = 3});
  EXPECT_THAT(rig_.batches, IsEmpty());
  EXPECT_EQ(rig_.scheduler.next_deadline(), Time() + milliseconds(10));
  rig_.now += milliseconds(1);
  rig_.Step();
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(2, 3)));
  EXPECT_EQ(rig_.scheduler.next_deadline(), kNever);
}

TEST_P(BatcherTest, HeldBatchStartsOnceItIsLargeEnoughOrTheDeviceFallsIdle) {
  rig_.AddOther({.id = 1});
  for (const SubmissionId id : {2, 3, 4, 5}) rig_.Add({.id = id});
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(2, 3, 4)));
  rig_.End(2);
  EXPECT_THAT(rig_.issued, ElementsAre(1, 2));
  rig_.End(1);
  EXPECT_THAT(rig_.issued, ElementsAre(1, 2, 5));
}

TEST_P(BatcherTest, HeldBatchDoesNotHoldBackAFullOne) {
  rig_.AddOther({.id = 1});
  rig_.Add({.id = 2});
  rig_.Add({.id = 3}, 3, "other");
  EXPECT_THAT(rig_.issued, ElementsAre(1, 3));
}

TEST_P(BatcherTest, CancelledAndExpiredCallsLeaveAndUrgentOnesLead) {
  for (const SubmissionId id : {1, 2, 3}) rig_.Add({.id = id});
  rig_.Add({.id = 4, .deadline = Time() + milliseconds(1)});
  rig_.Add({.id = 5, .priority = 1});
  rig_.scheduler.Cancel(2, absl::CancelledError("no"));
  rig_.now += milliseconds(1);
  rig_.End(1);
  EXPECT_TRUE(Fails(rig_.results[4], StatusCode::kDeadlineExceeded));
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(5, 3)));
}

TEST_P(BatcherTest, CallThatWaitsOnOtherWorkDoesNotHoldUpABatch) {
  rig_.AddOther({.id = 1, .signals = {{kTimeline, 1}}});
  rig_.Add({.id = 2, .waits = {{kTimeline, 1}}});
  rig_.Add({.id = 3}, 2);
  rig_.Add({.id = 4});
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(3, 4)));
}

TEST_P(BatcherTest, OwnerCanShrinkABatch) {
  for (const SubmissionId id : {1, 2, 3, 4}) rig_.Add({.id = id});
  rig_.admitted_rows = 0;
  rig_.End(1);
  rig_.admitted_rows = 2;
  rig_.End(2);
  EXPECT_THAT(rig_.batches, ElementsAre(ElementsAre(3, 4)));
}

TEST(Batcher, EachMemberHasItsOwnOutcome) {
  Calls rig(fake::kPlain, {.max_rows = 4});
  rig.Add({.id = 1});
  rig.Add({.id = 2, .signals = {{kTimeline, 1}}});
  rig.Add({.id = 3, .signals = {{kTimeline + 1, 1}}});
  rig.End(1);
  rig.scheduler.Complete({rig.tickets[2]}, rig.now,
                         std::array{absl::AbortedError("bad"), absl::OkStatus()});
  EXPECT_TRUE(Fails(rig.scheduler.Find(kTimeline)->failure(), StatusCode::kAborted, "bad"));
  EXPECT_OK(rig.results.at(3));
  EXPECT_EQ(rig.scheduler.Find(kTimeline + 1)->value(), 1);
}

TEST_P(BatcherTest, RandomCallsAllFinishInQueueOrderWithinThePolicy) {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    const uint32_t instances = 1 + seed % 3;
    Calls rig(GetParam(), {instances, 5, 4, milliseconds(seed % 2)});
    std::map<SubmissionId, std::pair<uint32_t, QueueId>> made;
    for (int step = 0; made.size() < 60 || rig.scheduler.unfinished() > 0; ++step) {
      ASSERT_LT(step, 10'000) << "seed " << seed << " is stuck";
      const SubmissionId id = made.size() + 1;
      const std::vector<hal::Ticket> running = rig.device.Runnable();
      if (random() % 4 > 0 && id <= 60) {
        made[id] = {1 + random() % 3, 1 + random() % 12};
        rig.Add({.id = id, .queue = made[id].second}, made[id].first, id % 4 > 0 ? "a" : "b");
      } else if (!running.empty()) {
        rig.device.End(running[random() % running.size()]);
      }
      rig.now += std::chrono::microseconds(300);
      rig.Step();
      ASSERT_LE(
          std::ranges::count_if(rig.issued, [&](auto one) { return !rig.results.contains(one); }),
          instances);
    }
    EXPECT_FALSE(rig.batches.empty());
    for (const std::vector<SubmissionId>& batch : rig.batches) {
      uint32_t rows = 0;
      for (const SubmissionId id : batch) {
        rows += made[id].first;
        EXPECT_EQ(id % 4 > 0, batch.front() % 4 > 0);
      }
      EXPECT_LE(rows, 5);
    }
    std::map<QueueId, SubmissionId> last;
    for (const SubmissionId id : rig.finished)
      EXPECT_LT(std::exchange(last[made[id].second], id), id);
  }
}

class ModelLaneTest : public testing::Test {
 protected:
  void Add(Submission submission, bool model) {
    const SubmissionId id = submission.id;
    submission.kind = WorkKind::kCompute;
    rig_.scheduler.Submit(std::move(submission));
    const Membership membership = {.policy = rig_.policy, .takes_model_lane = true};
    rig_.scheduler.Prepared(id, absl::OkStatus(),
                            model ? std::make_shared<Membership>(membership) : nullptr);
    rig_.Step();
  }

  Calls rig_{{.compute_lanes = 1, .model_lanes = 2, .chains_work = true}, {.instances = 3}};
};

TEST_F(ModelLaneTest, EachHoldsOneCallAndLeavesOtherWorkFree) {
  for (const SubmissionId id : {1, 2, 3, 4}) Add({.id = id, .queue = id}, /*model=*/id < 4);
  EXPECT_THAT(rig_.issued, ElementsAre(1, 2, 4));
  rig_.End(2);
  EXPECT_EQ(rig_.tickets.at(1).lane, 2);
  EXPECT_EQ(rig_.tickets.at(3).lane, 3);
  EXPECT_EQ(rig_.tickets.at(4).lane, 0);
}

TEST_F(ModelLaneTest, NothingIsChainedBehindWorkThatCanFail) {
  Add({.id = 1, .queue = 1, .signals = {{kTimeline, 1}}}, /*model=*/true);
  Add({.id = 2, .queue = 1}, /*model=*/false);
  Add({.id = 3, .queue = 2, .waits = {{kTimeline, 1}}}, /*model=*/false);
  EXPECT_THAT(rig_.issued, ElementsAre(1));
  rig_.device.End(rig_.tickets.at(1), absl::AbortedError("a bad shape"));
  rig_.Step();
  EXPECT_THAT(rig_.issued, ElementsAre(1, 2));
  EXPECT_TRUE(Fails(rig_.results.at(3), StatusCode::kAborted, "a bad shape"));
}

}  // namespace
}  // namespace shunter::scheduler
