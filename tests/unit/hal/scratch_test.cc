#include "backends/hal/scratch.h"

#include <atomic>
#include <thread>

#include "backends/hal/budget.h"
#include "backends/hal/scratch_turns.h"
#include "base/status.h"
#include "tests/support/status_matchers.h"

namespace shunter::hal {
namespace {

using test::Fails;
using testing::ElementsAre;
using testing::IsEmpty;
using enum absl::StatusCode;

constexpr uint64_t kMiB = 1 << 20;

TEST(Budget, CountsChargesWhileTheyLast) {
  Budget budget(8 * kMiB);
  ASSERT_OK_AND_ASSIGN(Budget::Charge first, budget.Take(5 * kMiB));
  EXPECT_TRUE(Fails(budget.Take(4 * kMiB), kResourceExhausted,
                    "needs 4.0 MiB; 3.0 MiB of its 8.0 MiB budget is free (see --memory-budget)"));
  EXPECT_TRUE(Fails(budget.Take(UINT64_MAX), kResourceExhausted, "budget"));
  ASSERT_OK_AND_ASSIGN(const Budget::Charge second, budget.Take(3 * kMiB));
  EXPECT_EQ(budget.used(), 8 * kMiB);
  first.reset();
  EXPECT_EQ(budget.used(), 3 * kMiB);
}

TEST(Budget, OfZeroIsNoLimit) { EXPECT_OK(Budget(0).Take(uint64_t{1} << 60)); }

struct Counted final : Memory {
  explicit Counted(Budget::Charge charge, uint64_t bytes)
      : charge(std::move(charge)), bytes(bytes) {}
  uint64_t size() const override { return bytes; }

  Budget::Charge charge;
  uint64_t bytes;
};

class ScratchTest : public testing::Test {
 protected:
  explicit ScratchTest(Duration rest = {})
      : scratch_({.lanes = 3, .most_own_bytes = 4 * kMiB, .rest = rest}, budget_,
                 [this](uint32_t, uint64_t size) -> absl::StatusOr<std::unique_ptr<Memory>> {
                   ASSIGN_OR_RETURN(Budget::Charge charge, budget_.Take(size));
                   return std::make_unique<Counted>(std::move(charge), size);
                 }) {}

  Budget budget_{32 * kMiB};
  Scratch scratch_;
};

TEST_F(ScratchTest, OneBlockFollowsTheLargestClaim) {
  Scratch::Claim small = scratch_.Reserve(kMiB).value();
  Scratch::Claim large = scratch_.Reserve(8 * kMiB).value();
  Scratch::Claim middle = scratch_.Reserve(6 * kMiB).value();
  EXPECT_EQ(budget_.used(), 8 * kMiB);
  large.reset();
  EXPECT_EQ(budget_.used(), 8 * kMiB) << "it is not worth replacing";
  scratch_.Trim();
  EXPECT_EQ(budget_.used(), 6 * kMiB);
  middle.reset();
  EXPECT_EQ(budget_.used(), kMiB);
  small.reset();
  EXPECT_EQ(budget_.used(), 0);
}

TEST_F(ScratchTest, ARefusedClaimLeavesTheBlock) {
  const Scratch::Claim claim = scratch_.Reserve(kMiB).value();
  EXPECT_TRUE(Fails(scratch_.Reserve(33 * kMiB), kResourceExhausted, "needs 33.0 MiB"));
  EXPECT_EQ(scratch_.shared()->size(), kMiB);
}

TEST_F(ScratchTest, SlackIsGivenUpWhenItDoesNotFit) {
  const Budget::Charge other = budget_.Take(15 * kMiB).value();
  const Scratch::Claim claim = scratch_.Reserve(17 * kMiB).value();
  EXPECT_EQ(budget_.used(), 32 * kMiB);
}

TEST_F(ScratchTest, ALaneGetsABlockOnlyWithinTheLimits) {
  const Scratch::Claim claim = scratch_.Reserve(8 * kMiB).value();
  scratch_.Provide(0, 8 * kMiB);
  EXPECT_EQ(scratch_.Own(0, 1), nullptr);
  const Budget::Charge other = budget_.Take(14 * kMiB).value();
  scratch_.Provide(0, 4 * kMiB);
  EXPECT_NE(scratch_.Own(0, 4 * kMiB), nullptr);
  EXPECT_EQ(scratch_.Own(0, 5 * kMiB), nullptr);
  scratch_.Provide(1, 4 * kMiB);
  EXPECT_EQ(scratch_.Own(1, 1), nullptr) << "only 6 MiB is free";
}

TEST_F(ScratchTest, TrimWaitsForARunInALanesBlock) {
  const Scratch::Claim claim = scratch_.Reserve(kMiB).value();
  scratch_.Provide(1, kMiB);
  Scratch::Block running = scratch_.Own(1, kMiB);
  std::jthread trimmer([&] {
    scratch_.Trim();
    EXPECT_EQ(budget_.used(), kMiB);
  });
  while (scratch_.Own(1, kMiB) != nullptr) std::this_thread::yield();
  EXPECT_EQ(budget_.used(), 2 * kMiB);
  running.reset();
}

class RestingScratch : public ScratchTest {
 protected:
  RestingScratch() : ScratchTest(std::chrono::hours(1)) {}
};

TEST_F(RestingScratch, LeavesTrimmedMemoryToOthers) {
  const Scratch::Claim claim = scratch_.Reserve(kMiB).value();
  scratch_.Trim();
  scratch_.Provide(0, kMiB);
  EXPECT_EQ(budget_.used(), kMiB);
}

TEST_F(ScratchTest, RunsThatDoNotOverlapShareOneBlock) {
  const Scratch::Claim claim = scratch_.Reserve(kMiB).value();
  {
    ScratchTurns turns(scratch_);
    const Ticket second = {0, 2};
    EXPECT_THAT(turns.Take({0, 1}, kMiB, {}).waits, IsEmpty());
    EXPECT_THAT(turns.Take(second, kMiB, {}).waits, IsEmpty());
    EXPECT_THAT(turns.Take({1, 1}, kMiB, {&second, 1}).waits, ElementsAre(second));
    turns.Retire(std::vector<Completion>{{{0, 1}}, {second}, {{1, 1}}});
    EXPECT_THAT(turns.Take({2, 1}, kMiB, {}).waits, IsEmpty());
  }
  EXPECT_EQ(budget_.used(), kMiB);
}

TEST_F(ScratchTest, RunsThatOverlapTakeTurnsUntilALaneHasItsOwn) {
  const Scratch::Claim claim = scratch_.Reserve(kMiB).value();
  ScratchTurns turns(scratch_);
  const Memory* shared = turns.Take({0, 1}, kMiB, {}).memory;
  EXPECT_THAT(turns.Take({1, 1}, kMiB, {}).waits, ElementsAre(Ticket{0, 1}));
  while (scratch_.Own(1, kMiB) == nullptr) std::this_thread::yield();
  EXPECT_THAT(turns.Take({0, 2}, kMiB, {}).waits, ElementsAre(Ticket{1, 1}));
  const ScratchTurns::Turn own = turns.Take({1, 2}, kMiB, {});
  EXPECT_THAT(own.waits, IsEmpty());
  EXPECT_EQ(own.slot, Scratch::SlotOf(1));
  EXPECT_NE(own.memory, shared);
  EXPECT_EQ(turns.Take({1, 3}, kMiB, {}, /*must_share=*/true).memory, shared);
  EXPECT_EQ(budget_.used(), 2 * kMiB);
}

TEST_F(ScratchTest, AReplacedBlockLastsUntilItsRunIsRetired) {
  const Scratch::Claim small = scratch_.Reserve(kMiB).value();
  Scratch::Claim large;
  {
    ScratchTurns turns(scratch_);
    turns.Take({0, 1}, kMiB, {});
    large = scratch_.Reserve(4 * kMiB).value();
    EXPECT_EQ(budget_.used(), 5 * kMiB);
    turns.Retire(std::vector<Completion>{{{0, 1}}});
    scratch_.Trim();
    EXPECT_EQ(budget_.used(), 4 * kMiB);
  }
}

}  // namespace
}  // namespace shunter::hal
