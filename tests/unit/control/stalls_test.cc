// The pure parts: WaitGraph, DescribeChain and StallPolicy.
#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "server/control/chain_text.h"
#include "server/control/limits.h"
#include "server/control/stall_policy.h"
#include "tests/unit/control/activities.h"

namespace shunter::control {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr uint64_t kT = 100;
constexpr uint64_t kU = 200;
constexpr uint64_t kV = 300;

class StallsTest : public testing::Test {
 protected:
  DeviceActivity& cpu() { return snapshot_[0]; }
  DeviceActivity& gpu() { return snapshot_[1]; }

  std::vector<std::string> Explain(uint64_t timeline, uint64_t value,
                                   const Viewer& viewer = {.sees_all = true}) {
    v1::TimelinePoint point;
    SetPoint(timeline, value, point);
    return DescribeChain(WaitGraph(snapshot_).Follow(point), viewer);
  }

  // Each cycle's labels, sorted.
  std::vector<std::string> Cycles() {
    std::vector<std::string> cycles;
    for (const Chain& cycle : WaitGraph(snapshot_).FindCycles()) {
      std::set<std::string> labels;
      for (const Chain::Step& step : cycle.steps) labels.insert(step.submission->label());
      cycles.push_back(absl::StrJoin(labels, " "));
    }
    return cycles;
  }

  StallPolicy::Decision DecideAt(Duration time, bool whole = true) {
    return policy_.Decide(WaitGraph(snapshot_), whole, Time() + time);
  }

  std::vector<DeviceActivity> snapshot_ = {{"cpu:0"}, {"cuda:0"}};
  StallPolicy policy_;
};

TEST_F(StallsTest, ChainCrossesDevicesAndQueueOrderToAValueThatNobodySignals) {
  AddWork(cpu(), "a", 1, {{kU, 1}}, {{kT, 3}});
  AddWork(gpu(), "b", 2, {{kV, 7}});
  AddWork(gpu(), "between", 2);
  AddWork(gpu(), "c", 2, {}, {{kU, 1}});
  EXPECT_THAT(
      Explain(kT, 2),
      ElementsAre(
          "the wait is for timeline 100 at 2, which is to be signalled by a on queue 1 of cpu:0",
          "that waits for timeline 200 at 1, which is to be signalled by c on queue 2 of cuda:0",
          "that is queued behind b on queue 2 of cuda:0",
          "that waits for timeline 300 at 7, which nothing has been submitted to signal"));
  EXPECT_THAT(Explain(kT, 4), ElementsAre("the wait is for timeline 100 at 4, which nothing has "
                                          "been submitted to signal"));
}

TEST_F(StallsTest, ChainEndsInRunningWork) {
  auto& running = AddWork(cpu(), "a", 1);
  AddWork(cpu(), "b", 1, {}, {{kT, 1}});
  EXPECT_EQ(Explain(kT, 1).back(), "that waits for the device, or is being prepared");
  running.set_started(1);
  running.set_blocked_on("callback \"emit\"");
  EXPECT_EQ(Explain(kT, 1).back(), "that is running, and waits for callback \"emit\"");
}

TEST_F(StallsTest, ChainPrefersTheSignallerThatWillFinish) {
  AddWork(cpu(), "held", 1, {{kV, 1}}, {{kT, 1}});
  AddWork(cpu(), "running", 2, {}, {{kT, 2}}).set_started(1);
  EXPECT_THAT(Explain(kT, 1), ElementsAre(testing::HasSubstr("by running"), "that is running"));
}

TEST_F(StallsTest, LongChainIsCut) {
  for (uint64_t i = 1; i < 1000; ++i) AddWork(cpu(), "a", i, {{i + 1, 1}}, {{i, 1}});
  const std::vector<std::string> lines = Explain(1, 1);
  EXPECT_EQ(lines.size(), kMaxChainSteps + 1);
  EXPECT_EQ(lines.back(), "and so on");
}

TEST_F(StallsTest, ViewerGetsItsOwnNamesAndNothingOfOthers) {
  AddWork(gpu(), "secret", 2, {{kV, 9}}, {{kT, 1}});
  AddWork(gpu(), "secret", 3, {{kU, 1}}, {{kV, 9}});
  EXPECT_THAT(
      Explain(kT, 1, {.timelines = {{kT, 5}}}),
      ElementsAre("the wait is for timeline 5 at 1, which is to be signalled by other work"));
  EXPECT_THAT(
      Explain(kT, 1, {.timelines = {{kT, 5}, {kU, 6}}}),
      ElementsAre("the wait is for timeline 5 at 1, which is to be signalled by other work",
                  "that depends on timeline 6 at 1, which nothing has been submitted to signal"));
}

TEST_F(StallsTest, CycleLeavesOutBystandersAndDependants) {
  AddWork(cpu(), "dependant", 3, {{kT, 1}});
  AddWork(cpu(), "a", 1, {{kT, 1}});
  AddWork(cpu(), "between", 1);
  AddWork(cpu(), "b", 1, {}, {{kU, 1}});
  AddWork(cpu(), "behind", 1);
  AddWork(gpu(), "c", 2, {{kV, 1}, {kU, 1}}, {{kT, 1}});
  AddWork(gpu(), "own", 0, {{kV + 1, 4}}, {{kV + 1, 4}});
  EXPECT_THAT(Cycles(), ElementsAre("a b c", "own"));
  EXPECT_EQ(Explain(kT, 1).back(), "that closes a cycle");
}

TEST_F(StallsTest, WaitForALowerValueIsNoCycle) {
  AddWork(cpu(), "a", 1, {{kT, 1}}, {{kT, 2}});
  AddWork(cpu(), "b", 1, {{kT, 2}}, {{kT, 3}});
  EXPECT_THAT(Cycles(), IsEmpty());
  EXPECT_THAT(Explain(kT, 3).back(), testing::HasSubstr("only a signal from elsewhere"));
}

TEST_F(StallsTest, AnotherSignallerThatMayYetRunIsAWayOut) {
  AddWork(cpu(), "a", 1, {{kT, 1}}, {{kT, 1}});
  AddWork(gpu(), "rescue", 2, {{kV, 1}}, {{kT, 2}});
  EXPECT_THAT(Cycles(), IsEmpty());
}

TEST_F(StallsTest, SubmissionsWithNoQueueHaveNoOrder) {
  AddWork(cpu(), "a", 0, {{kT, 1}});
  AddWork(cpu(), "b", 0, {}, {{kT, 1}});
  EXPECT_THAT(Cycles(), IsEmpty());
}

using Listed = internal::Activity::Submission;

// Runs whatever can run, with a host that meets each wait for a value that is nobody's to signal.
std::set<const Listed*> FindStuckSlowly(const std::vector<DeviceActivity>& snapshot) {
  std::set<const Listed*> left;
  std::set<std::pair<uint64_t, uint64_t>> promised;
  for (const DeviceActivity& device : snapshot) {
    for (const Listed& submission : device.activity.submissions()) {
      left.insert(&submission);
      for (const auto& point : submission.signals())
        promised.emplace(point.timeline(), point.value());
    }
  }
  std::map<uint64_t, uint64_t> values;
  const auto met = [&](const v1::TimelinePoint& wait) {
    return values[wait.timeline()] >= wait.value() ||
           !promised.contains({wait.timeline(), wait.value()});
  };
  for (size_t before = 0; std::exchange(before, left.size()) != left.size();) {
    for (const DeviceActivity& device : snapshot) {
      std::set<uint64_t> blocked;
      for (const Listed& submission : device.activity.submissions()) {
        if (!left.contains(&submission) || !blocked.insert(submission.queue()).second ||
            !std::ranges::all_of(submission.waits(), met)) {
          continue;
        }
        left.erase(&submission);
        for (const auto& point : submission.signals()) {
          values[point.timeline()] = std::max(values[point.timeline()], point.value());
        }
      }
    }
  }
  return left;
}

TEST_F(StallsTest, RandomGraphsAgreeWithRunningThem) {
  std::mt19937 random(6);
  const auto pick = [&](uint64_t count) { return 1 + random() % count; };
  int with_cycles = 0;
  for (int round = 0; round < 2000; ++round) {
    for (DeviceActivity& device : snapshot_) device.activity.Clear();
    for (uint64_t count = pick(10); count > 0; --count) {
      const uint64_t queue = pick(4);
      Listed& submission = AddWork(snapshot_[queue % 2], "a", queue);
      for (auto* points : {submission.mutable_waits(), submission.mutable_signals()}) {
        for (uint64_t left = pick(3); left > 1; --left) SetPoint(pick(4), pick(2), *points->Add());
      }
    }
    const std::set<const Listed*> stuck = FindStuckSlowly(snapshot_);
    const std::vector<Chain> cycles = WaitGraph(snapshot_).FindCycles();
    ASSERT_EQ(cycles.empty(), stuck.empty()) << "round " << round;
    with_cycles += cycles.empty() ? 0 : 1;
    for (const Chain& cycle : cycles) {
      ASSERT_EQ(cycle.steps.front().submission, cycle.steps.back().submission);
      for (const Chain::Step& step : cycle.steps) ASSERT_TRUE(stuck.contains(step.submission));
    }
    ASSERT_THAT(Explain(pick(4), pick(2)), testing::Not(IsEmpty()));
  }
  EXPECT_THAT(with_cycles, testing::AllOf(testing::Gt(200), testing::Lt(1800)));
}

TEST_F(StallsTest, CycleFailsOnlyWhenItIsSeenAgainLater) {
  constexpr Duration kPause = StallPolicy::kConfirmation;
  Listed& member = AddWork(cpu(), "a", 1, {{kT, 1}}, {{kT, 1}});
  EXPECT_EQ(DecideAt({}).next, Time() + kPause);
  EXPECT_THAT(DecideAt(kPause / 2).cycles, IsEmpty());
  member.set_id(99);
  EXPECT_THAT(DecideAt(kPause).cycles, IsEmpty());
  EXPECT_EQ(DecideAt(2 * kPause).cycles.size(), 1);
}

TEST_F(StallsTest, PartialSnapshotFailsNothing) {
  AddWork(cpu(), "a", 1, {{kT, 1}}, {{kT, 1}});
  DecideAt({});
  const StallPolicy::Decision decision = DecideAt(std::chrono::seconds(1), /*whole=*/false);
  EXPECT_THAT(decision.cycles, IsEmpty());
  EXPECT_LT(decision.next, Time() + StallPolicy::kLongWait);
}

TEST_F(StallsTest, LongWaitIsReportedOnceAndThenNothingIsDue) {
  EXPECT_EQ(DecideAt({}).next, kNever);
  AddWork(cpu(), "a", 1, {{kT, 1}});
  AddWork(cpu(), "behind", 1, {{kT, 2}});
  EXPECT_EQ(DecideAt({}).next, Time() + StallPolicy::kLongWait);
  const StallPolicy::Decision decision = DecideAt(StallPolicy::kLongWait);
  ASSERT_EQ(decision.stalled.size(), 1);
  EXPECT_THAT(
      DescribeChain(decision.stalled[0], {.sees_all = true}),
      ElementsAre("a on queue 1 of cpu:0 is held up",
                  "that waits for timeline 100 at 1, which nothing has been submitted to signal"));
  EXPECT_EQ(decision.next, kNever);
  const StallPolicy::Decision later = DecideAt(3 * StallPolicy::kLongWait);
  EXPECT_THAT(later.stalled, IsEmpty());
  EXPECT_EQ(later.still_stalled, 1);
}

}  // namespace
}  // namespace shunter::control
