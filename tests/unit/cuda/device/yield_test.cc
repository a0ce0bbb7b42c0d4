#include "backends/cuda/yield_points.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda {
namespace {

using std::chrono::microseconds;

TEST(YieldPoints, CutAProgramIntoShortStretches) {
  const YieldPoint point;
  Program program;
  // The two that are not timed take the 16 that the others leave.
  for (const double time : {24, 11, 10, 0, 40, 28, 0, 24}) {
    Step step = {.microseconds = time};
    if (!program.steps.empty()) step.placement.after.push_back(program.steps.size() - 1);
    program.steps.push_back(step);
  }
  std::vector<bool> yields;
  for (const Step& step :
       WithYieldPoints(program, point, microseconds(153), microseconds(34)).steps) {
    yields.push_back(step.prelude == &point);
  }
  EXPECT_THAT(yields, testing::ElementsAre(0, 1, 0, 0, 1, 1, 1, 0));
}

TEST(Holding, LastsWhileUrgentWorkCanRun) {
  Holding holding(4, 8);
  const std::array<hal::Ticket, 1> producer = {{{0, 1}}};
  holding.Issued(producer[0], {}, true);
  holding.Issued({1, 1}, {}, true);
  EXPECT_FALSE(holding.active());
  holding.Issued({4, 1}, {}, false);
  EXPECT_TRUE(holding.Decide(Time()));
  holding.Issued({5, 1}, producer, false);
  EXPECT_FALSE(holding.Decide(Time())) << "it would hold up its own producer";
  holding.Ended(producer[0]);
  holding.Ended({4, 1});
  EXPECT_TRUE(holding.Decide(Time()));
  holding.Ended({5, 1});
  EXPECT_TRUE(holding.active()) << "the flag is still up";
  EXPECT_FALSE(holding.Decide(Time()));
  EXPECT_FALSE(holding.active());
}

TEST(Holding, LeavesLongWorkHalfOfTheTime) {
  Holding holding(4, 8);
  holding.Issued({0, 1}, {}, true);
  holding.Issued({4, 1}, {}, false);
  int held = 0;
  for (int tick = 0; tick < 10'000; ++tick) {
    held += holding.Decide(Time() + std::chrono::milliseconds(tick)) ? 1 : 0;
  }
  EXPECT_NEAR(held, 5250, 20);
}

}  // namespace
}  // namespace shunter::cuda
