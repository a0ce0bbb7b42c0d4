#include "server/control/blame.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/control/backoff.h"
#include "server/control/cover.h"

namespace shunter::control {
namespace {

constexpr Time kNoon = Time(std::chrono::hours(12));

Time NoonPlus(int count) { return kNoon + std::chrono::seconds(count); }

Flight FlightOf(uint64_t module, Flight::State state = Flight::State::kOnDevice,
                Time since = kNoon) {
  return {.state = state, .since = since, .module = module, .id = 100 + module};
}

TEST(Blame, TwoStrikesQuarantineAndEachFurtherOneDoublesThat) {
  Blame blame;
  const Fault fault = {.flights = {FlightOf(1)}};
  const Verdict first = blame.Judge(fault, kNoon);
  EXPECT_TRUE(first.struck);
  EXPECT_EQ(first.culprit.value_or(Flight()).id, 101);
  EXPECT_EQ(blame.QuarantineLeft(1, kNoon).count(), 0);
  EXPECT_EQ(blame.Judge(fault, kNoon).quarantine.count(), 30);
  EXPECT_EQ(blame.QuarantineLeft(1, NoonPlus(29)).count(), 1);
  EXPECT_EQ(blame.QuarantineLeft(1, NoonPlus(30)).count(), 0);
  EXPECT_EQ(blame.QuarantineLeft(2, kNoon).count(), 0);
  EXPECT_EQ(blame.Judge(fault, NoonPlus(31)).quarantine.count(), 60);
}

TEST(Blame, OldStrikesAreForgotten) {
  Blame blame;
  blame.Judge({.flights = {FlightOf(1)}}, kNoon);
  EXPECT_EQ(blame.Judge({.flights = {FlightOf(1)}}, NoonPlus(601)).quarantine.count(), 0);
}

TEST(Blame, ModulesThatRanTogetherGetProbationAndNoStrike) {
  Blame blame;
  for (const int probation : {10, 20, 40}) {
    const Verdict verdict = blame.Judge({.flights = {FlightOf(1), FlightOf(2)}}, kNoon);
    EXPECT_FALSE(verdict.struck || verdict.culprit);
    EXPECT_THAT(verdict.suspects, testing::ElementsAre(1, 2));
    EXPECT_EQ(verdict.probation.count(), probation);
  }
}

TEST(Blame, NobodyIsStruckOnAPartialRecord) {
  EXPECT_FALSE(Blame().Judge({.flights = {FlightOf(1)}, .whole = false}, kNoon).struck);
}

TEST(Blame, CopiesAndPausedCallsAreNoSuspects) {
  const Verdict verdict = Blame().Judge(
      {.flights = {FlightOf(0), FlightOf(1, Flight::State::kPaused), FlightOf(2)}}, kNoon);
  EXPECT_TRUE(verdict.struck);
  EXPECT_THAT(verdict.suspects, testing::ElementsAre(2));
}

TEST(Blame, AModuleOnItsWayBackHidesNoCulprit) {
  const Verdict back =
      Blame().Judge({.flights = {FlightOf(1)}, .loading = {2}, .proven = {2}}, kNoon);
  EXPECT_THAT(back.suspects, testing::ElementsAre(1));
  const Verdict unknown = Blame().Judge({.flights = {FlightOf(1)}, .loading = {2}}, kNoon);
  EXPECT_THAT(unknown.suspects, testing::ElementsAre(1, 2));
}

TEST(Blame, NoCallOfABatchIsTheCulprit) {
  const Verdict verdict =
      Blame().Judge({.flights = {FlightOf(1), FlightOf(1, Flight::State::kInBatch)}}, kNoon);
  EXPECT_TRUE(verdict.struck);
  EXPECT_FALSE(verdict.culprit);
}

TEST(Watchdog, FindsTheOldestWorkThatIsFreeToRun) {
  const std::vector flights = {FlightOf(1, Flight::State::kOnDevice, kNever),
                               FlightOf(2, Flight::State::kOnDevice, NoonPlus(1)), FlightOf(3)};
  constexpr std::chrono::seconds kLimit(10);
  const WatchdogFinding early = FindOverdue(flights, kLimit, NoonPlus(9), false);
  EXPECT_FALSE(early.overdue);
  EXPECT_EQ(early.next, NoonPlus(10));
  EXPECT_EQ(FindOverdue(flights, kLimit, NoonPlus(12), false).overdue.value_or(Flight()).module, 3);
  EXPECT_EQ(FindOverdue({}, kLimit, kNoon, false).next, NoonPlus(10));
}

TEST(Watchdog, BlamesAStuckIssueOnlyIfThatRunsTheWork) {
  const std::vector flights = {FlightOf(1), FlightOf(2, Flight::State::kIssuing, NoonPlus(1))};
  for (const bool runs : {false, true}) {
    const auto found = FindOverdue(flights, std::chrono::seconds(10), NoonPlus(10), runs).overdue;
    EXPECT_EQ(found.value_or(Flight()).module, runs ? 2 : 1);
  }
}

TEST(Backoff, DoublesWhileWorkersDieYoungAndFadesWhileTheyLive) {
  Backoff backoff;
  const auto pause = [&](int lived) {
    return backoff.PauseAfter(std::chrono::seconds(lived)) / std::chrono::milliseconds(1);
  };
  for (int death = 0; death < 20; ++death) EXPECT_EQ(pause(1), 0);
  for (const int expected : {25, 50, 100, 200, 400, 800, 1600, 3200, 5000, 5000}) {
    EXPECT_EQ(pause(0), expected);
  }
  EXPECT_EQ(pause(2), 1250);
  EXPECT_EQ(pause(1'000'000), 0);
}

TEST(Cover, JoinsRangesInAnyOrder) {
  Cover cover;
  cover.Add(6, 4);
  cover.Add(0, 2);
  cover.Add(1, 4);
  EXPECT_FALSE(cover.HasAll(10));
  cover.Add(5, 1);
  EXPECT_TRUE(cover.HasAll(10));
  EXPECT_FALSE(cover.HasAll(11));
}

}  // namespace
}  // namespace shunter::control
