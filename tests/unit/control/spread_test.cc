#include "server/control/spread.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <vector>

#include "proto/ipc/load_board.h"

namespace shunter::control {
namespace {

using testing::ElementsAre;
using enum Presence;

Spread SpreadOf(const std::vector<Peer>& peers) { return PlanSpread(peers); }

TEST(Spread, ANewModuleGoesToTheLeastLoadedDeviceThatSuits) {
  EXPECT_THAT(SpreadOf({{kAbsent, 2}, {kAbsent, 0, false}, {kAbsent, 1}}).callable, ElementsAre(2));
  EXPECT_THAT(SpreadOf({{kRefused, 0, false}, {kAbsent, 9, false}}).callable, ElementsAre(1));
  EXPECT_THAT(SpreadOf({{kAbsent, 0}, {kLoading, 5}}).callable, ElementsAre(1));
}

TEST(Spread, AReplicaStartsOnlyWhileAllOthersAreBusierAndTakesNoCallUntilItIsLoaded) {
  EXPECT_EQ(SpreadOf({{kLoaded, 3}, {kLoaded, 0}, {kAbsent, 0}}).grow, std::nullopt);
  EXPECT_EQ(SpreadOf({{kLoaded, 1}, {kAbsent, 1}}).grow, std::nullopt);
  EXPECT_EQ(SpreadOf({{kLoaded, 1}, {kAbsent, 0}}).grow, 1);
  const Spread growing = SpreadOf({{kLoaded, 9}, {kLoading, 0}, {kAbsent, 0}});
  EXPECT_THAT(growing.callable, ElementsAre(0));
  EXPECT_EQ(growing.grow, std::nullopt);
}

TEST(Spread, NoReplicaStartsWhereItDoesNotSuitOrHasFailed) {
  EXPECT_EQ(SpreadOf({{kLoaded, 9}, {kAbsent, 0, false}, {kRefused, 0}}).grow, std::nullopt);
}

TEST(Spread, ACallGoesByLoadAndThenByItsData) {
  using Three = std::array<ipc::Replica, 3>;
  EXPECT_EQ(ipc::ChooseReplica(Three{{{.load = 1}, {}, {}}}), 1);
  EXPECT_EQ(ipc::ChooseReplica(Three{{{}, {}, {.has_data = true}}}), 2);
  EXPECT_EQ(ipc::ChooseReplica(Three{{{}, {}, {.load = 1, .has_data = true}}}), 0);
}

// The share of its time that the idlest of eight devices works. Each caller makes one call after
// another, of 1 to 10 ticks or, one time in ten, of 50 to 100. The module starts on one device, and
// the time that it takes to spread counts.
double SimulateEightDevices(int callers, uint32_t seed) {
  constexpr int kTicks = 30'000;
  constexpr int kTicksToLoad = 100;
  std::minstd_rand random(seed);
  std::array<Peer, 8> peers = {{{kLoaded}}};
  std::array<std::deque<uint32_t>, 8> jobs;
  std::array<int, 8> loaded_at = {};
  std::array<int, 8> worked = {};
  for (int now = 0; now < kTicks; ++now) {
    for (; callers > 0; --callers) {
      const Spread spread = PlanSpread(peers);
      if (spread.grow) {
        peers[*spread.grow].presence = kLoading;
        loaded_at[*spread.grow] = now + kTicksToLoad;
      }
      std::vector<ipc::Replica> replicas;
      replicas.reserve(spread.callable.size());
      for (const size_t index : spread.callable) replicas.push_back({.load = peers[index].load});
      const size_t chosen = spread.callable[ipc::ChooseReplica(replicas)];
      jobs[chosen].push_back(random() % 10 == 0 ? 50 + random() % 51 : 1 + random() % 10);
      ++peers[chosen].load;
    }
    for (size_t index = 0; index < peers.size(); ++index) {
      if (peers[index].presence == kLoading && loaded_at[index] == now) {
        peers[index].presence = kLoaded;
      }
      if (jobs[index].empty()) continue;
      ++worked[index];
      if (--jobs[index].front() > 0) continue;
      jobs[index].pop_front();
      --peers[index].load;
      ++callers;
    }
  }
  return static_cast<double>(std::ranges::min(worked)) / kTicks;
}

TEST(Spread, EightDevicesWithUnevenJobsStayBusy) {
  for (const int callers : {8, 20}) {
    const double busy = SimulateEightDevices(callers, callers);
    RecordProperty("busy_with_" + std::to_string(callers), std::to_string(busy));
    EXPECT_GE(busy, 0.95) << callers << " callers";
  }
}

}  // namespace
}  // namespace shunter::control
