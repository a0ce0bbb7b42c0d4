#include <deque>
#include <random>

#include "tests/unit/scheduler/rig.h"

namespace shunter::scheduler {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr hal::Capabilities kGpu = {.compute_lanes = 6, .chains_work = true, .urgent_lanes = 2};
constexpr hal::Capabilities kCpu = {.compute_lanes = 4, .urgent_lanes = 2};
constexpr hal::Capabilities kOneLane = {.compute_lanes = 1};

// Clients that each keep some calls on a queue, on a device whose running work shares it equally.
class Crowd : public Rig {
 public:
  struct Client {
    int32_t priority = 0;
    uint32_t tenant = 0;
    // Each call takes from this to a quarter more.
    Duration length = 1ms;
    size_t depth = 3;
    std::shared_ptr<const Membership> membership;

    Estimates estimates;
    size_t unfinished = 0;
    Duration had = {};
  };

  using Rig::Rig;

  // Compute work on a queue of its own, unless it names one.
  void Add(Submission submission, Estimates* estimates = nullptr,
           std::shared_ptr<const Membership> membership = nullptr) {
    const SubmissionId id = submission.id;
    submission.kind = WorkKind::kCompute;
    if (submission.queue == 0) submission.queue = 1000 + id;
    scheduler.Submit(std::move(submission));
    scheduler.Prepared(id, absl::OkStatus(), std::move(membership), estimates);
    Step();
  }

  void End(SubmissionId id) {
    device.End(tickets.at(id));
    Step();
  }

  void RunFor(Duration time) {
    constexpr Duration kTick = 50us;
    for (const Time end = now + time; now < end;) {
      for (size_t index = 0; index < clients.size(); ++index) Fill(index);
      now += kTick;
      const std::vector<hal::Ticket> running = device.Runnable();
      for (const hal::Ticket ticket : running) {
        Call& call = calls_.at(IdOf(ticket));
        call.client->had += kTick / running.size();
        call.left -= kTick / running.size();
        if (call.left <= Duration::zero()) device.End(ticket);
      }
      Step();
      for (const SubmissionId id : std::exchange(finished, {})) {
        --calls_.extract(id).mapped().client->unfinished;
        tickets.erase(id);
      }
    }
  }

  double ShareOf(uint32_t tenant) const {
    double own = 0;
    double all = 0;
    for (const Client& client : clients) {
      all += static_cast<double>(client.had.count());
      if (client.tenant == tenant) own += static_cast<double>(client.had.count());
    }
    return own / all;
  }

  std::deque<Client> clients;
  std::mt19937 random;

 private:
  struct Call {
    Client* client;
    Duration left;
  };

  void Fill(size_t index) {
    for (Client& client = clients[index]; client.unfinished < client.depth; ++client.unfinished) {
      calls_[++last_id_] = {&client, client.length + client.length * (random() % 25) / 100};
      Add({.id = last_id_,
           .queue = index + 1,
           .priority = client.priority,
           .tenant = client.tenant},
          &client.estimates, client.membership);
    }
  }

  std::map<SubmissionId, Call> calls_;
  SubmissionId last_id_ = 0;
};

Estimates Taking(Duration time) {
  Estimates estimates;
  for (uint32_t run = 0; run < Estimate::kFewestRuns; ++run) estimates.alone.Record(time);
  return estimates;
}

TEST(Priorities, EqualsFillTheOrdinaryLanesAndNeverYield) {
  Crowd rig(kGpu);
  for (SubmissionId id = 1; id <= 20; ++id) rig.Add({.id = id, .priority = 7});
  EXPECT_EQ(rig.issued.size(), 4 * Lanes::kChainedDepth);
  for (const SubmissionId id : rig.issued) EXPECT_EQ(rig.tickets[id].lane, (id - 1) % 4);
  EXPECT_THAT(rig.yields, testing::IsEmpty());
}

TEST(Priorities, UrgentWorkHasALaneAtOnceAndLowerWorkWaitsForIt) {
  for (const hal::Capabilities& device : {kGpu, kCpu}) {
    Crowd rig(device);
    for (SubmissionId id = 1; id <= 20; ++id) rig.Add({.id = id, .priority = -1});
    const std::vector<SubmissionId> lower = std::exchange(rig.issued, {});
    rig.Add({.id = 100});
    EXPECT_EQ(rig.tickets.at(100).lane, device.compute_lanes - 2);
    for (const SubmissionId id : lower) rig.End(id);
    EXPECT_THAT(rig.issued, testing::ElementsAre(100));
    rig.End(100);
    EXPECT_TRUE(rig.yields.contains(lower.size() + 1));
    EXPECT_FALSE(rig.yields.contains(100));
  }
}

TEST(Priorities, LowerWorkIsBoundedByItsTimeUntilTheUrgentHasBeenQuiet) {
  Crowd rig(kGpu);
  Estimates brief = Taking(Arbiter::kLowerBudget / 3);
  rig.Add({.id = 1, .priority = 1});
  rig.End(1);
  for (SubmissionId id = 2; id <= 10; ++id) rig.Add({.id = id}, &brief);
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(rig.yields.at(4), Arbiter::kLowerBudget / 3);
  rig.now += Arbiter::kRecent;
  rig.Step();
  EXPECT_EQ(rig.issued.size(), 10);
  EXPECT_EQ(rig.yields.size(), 3);
}

TEST(Priorities, ALowerCopyWaitsOnTheHostForItsProducer) {
  Crowd rig(kGpu);
  const auto copy = [&](SubmissionId id, QueueId queue, int32_t priority) {
    rig.scheduler.Submit({.id = id, .queue = queue, .priority = priority, .kind = WorkKind::kCopy});
    rig.scheduler.Prepared(id, absl::OkStatus());
    rig.Step();
  };
  copy(1, 1, 1);
  rig.End(1);
  rig.Add({.id = 2, .queue = 2});
  copy(3, 2, 0);
  copy(4, 1, 1);
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2, 4));
  rig.End(2);
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2, 4, 3));
}

TEST(Priorities, AReserveIsForPrioritiesAboveZero) {
  hal::Capabilities device = kGpu;
  device.reserves = true;
  Crowd rig(device);
  rig.Add({.id = 1, .priority = -1});
  rig.Add({.id = 2});
  rig.Add({.id = 3, .priority = 1});
  EXPECT_LT(rig.tickets.at(2).lane, 4);
  EXPECT_GE(rig.tickets.at(3).lane, 4);
}

TEST(Priorities, WithNoPrioritiesWorkGoesAsItBecomesReady) {
  Crowd rig(kOneLane, {.no_priorities = true});
  for (uint32_t id = 1; id <= 4; ++id) {
    rig.Add({.id = id, .priority = static_cast<int32_t>(id), .tenant = id / 4});
  }
  for (SubmissionId id = 1; id <= 4; ++id) rig.End(id);
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(rig.yields, testing::IsEmpty());
}

TEST(Priorities, AreLentThroughQueuesAndTimelinesInWhicheverOrderWorkComes) {
  std::array<int, 3> order = {0, 1, 2};
  do {
    Crowd rig(kOneLane);
    rig.Add({.id = 1});
    rig.Add({.id = 2, .priority = 5});
    for (const int queue : order) {
      if (queue == 0) {
        rig.Add({.id = 10, .queue = 1});
        rig.Add({.id = 11, .queue = 1, .signals = {{1, 3}}});
        rig.Add({.id = 12, .queue = 1, .signals = {{1, 4}}});
      } else if (queue == 1) {
        rig.Add({.id = 20, .priority = -9, .waits = {{1, 2}}, .signals = {{2, 1}}});
      } else {
        rig.Add({.id = 30, .priority = 9, .waits = {{2, 1}}});
      }
    }
    for (size_t ended = 0; ended < rig.issued.size(); ++ended) rig.End(rig.issued[ended]);
    EXPECT_THAT(rig.issued, testing::ElementsAre(1, 10, 11, 20, 30, 2, 12));
  } while (std::ranges::next_permutation(order).found);
}

TEST(Priorities, ABatchIsAsUrgentAsItsMostUrgentCallAndDoesNotWaitForLowerWork) {
  Crowd rig(kGpu);
  const auto member = std::make_shared<Membership>(
      std::make_shared<Policy>(Policy{.max_rows = 8, .enough_rows = 8, .delay = 1s}), "same", 1);
  rig.Add({.id = 1});
  rig.Add({.id = 2}, nullptr, member);
  rig.Add({.id = 3, .priority = 1}, nullptr, member);
  EXPECT_THAT(rig.batches, testing::ElementsAre(testing::ElementsAre(3, 2)));
  EXPECT_GE(rig.tickets.at(2).lane, 4);
}

TEST(Priorities, WorkThatIsHeldBackAsksToBeLookedAtAgain) {
  Crowd rig(kCpu);
  rig.Add({.id = 1, .priority = 1});
  rig.Add({.id = 2});
  EXPECT_EQ(rig.scheduler.next_deadline(), rig.now + Arbiter::kPatience);
  rig.now += Arbiter::kPatience;
  rig.Step();
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2));
  EXPECT_EQ(rig.scheduler.next_deadline(), kNever);
}

TEST(Priorities, ThoseThatWaitBehindOneLongPieceKeepTheirOrder) {
  Crowd rig(kOneLane);
  rig.Add({.id = 1});
  rig.now += 1ms;
  rig.Add({.id = 2, .priority = -1});
  rig.now += 10 * Arbiter::kPatience;
  rig.Add({.id = 3, .priority = 1});
  rig.End(1);
  EXPECT_TRUE(rig.tickets.contains(3));
  EXPECT_FALSE(rig.tickets.contains(2));
}

TEST(Priorities, NoPriorityOrTenantStarves) {
  for (uint32_t seed = 0; seed < 18; ++seed) {
    Crowd rig(std::array{kGpu, kCpu, kOneLane}[seed % 3], {.weights = {5, 1}});
    rig.random.seed(seed);
    const auto limited =
        seed % 2 ? std::make_shared<Membership>(std::make_shared<Policy>()) : nullptr;
    for (uint32_t index = 0; index < 9; ++index) {
      rig.clients.push_back({.priority = 1 - static_cast<int32_t>(index / 3),
                             .tenant = index % 3 / 2,
                             .length = 100us * (1 + rig.random() % 10),
                             .membership = limited});
    }
    rig.RunFor(600ms);
    Duration top = {};
    for (const Crowd::Client& client : rig.clients) {
      EXPECT_GE(client.had, 2 * client.length) << "seed " << seed;
      if (client.priority == 1) top += client.had;
    }
    EXPECT_GT(top, 500ms) << "seed " << seed;
  }
}

TEST(Tenants, ShareTheDeviceByWeightHoweverManyQueuesTheyHave) {
  for (uint32_t seed = 0; seed < 18; ++seed) {
    const uint32_t weight = 1 + seed / 6;
    Crowd rig(std::array{kGpu, kCpu, kOneLane}[seed % 3], {.weights = {1, weight}});
    rig.random.seed(seed);
    const auto limited =
        seed % 2 ? std::make_shared<Membership>(std::make_shared<Policy>()) : nullptr;
    for (uint32_t index = 0; index < 9; ++index) {
      rig.clients.push_back(
          {.tenant = index / 8, .length = 100us * (1 + rig.random() % 20), .membership = limited});
    }
    rig.RunFor(500ms);
    EXPECT_NEAR(rig.ShareOf(1), weight / (1.0 + weight), 0.05) << "seed " << seed;
  }
}

TEST(Tenants, OneThatRestsLeavesTheDeviceToOthersAndSavesUpLittle) {
  Crowd rig(kGpu);
  rig.clients = {{.tenant = 0}, {.tenant = 1}};
  rig.RunFor(20ms);
  rig.clients[1].depth = 0;
  rig.RunFor(20ms);
  rig.clients[0].had = {};
  rig.RunFor(300ms);
  EXPECT_GT(std::exchange(rig.clients[0].had, {}), 295ms);
  rig.clients[1].depth = 3;
  rig.RunFor(100ms);
  EXPECT_GT(rig.clients[0].had, 40ms);
}

TEST(Deadlines, ALengthIsLearntFromPipelinedCalls) {
  Crowd rig(kGpu);
  rig.clients = {{.length = 2ms}};
  rig.RunFor(50ms);
  const Duration learnt = rig.clients[0].estimates.alone.value().value_or(Duration());
  EXPECT_TRUE(learnt >= 2ms && learnt <= 2500us) << learnt.count();
}

TEST(Deadlines, AnEstimateIsTheSecondShortestOfTheLatestRuns) {
  std::mt19937 random;
  Estimate estimate;
  std::vector<Duration> runs;
  while (runs.size() < 200) {
    estimate.Record(runs.emplace_back(1ms * (1 + random() % 12)));
    if (runs.size() < Estimate::kRuns) continue;
    std::vector<Duration> latest(runs.end() - Estimate::kRuns, runs.end());
    std::ranges::sort(latest);
    ASSERT_EQ(estimate.value(), latest[1]) << runs.size();
  }
}

TEST(Deadlines, WorkIsDroppedOnceItCannotEndInTime) {
  Crowd rig(kOneLane);
  Estimates slow = Taking(10ms);
  rig.Add({.id = 1});
  rig.Add({.id = 2, .signals = {{1, 1}}, .end_by = rig.now + 15ms}, &slow);
  rig.Add({.id = 3, .end_by = rig.now + 15ms});
  EXPECT_EQ(rig.scheduler.next_deadline(), rig.now + 5ms);
  rig.now += 6ms;
  rig.End(1);
  EXPECT_TRUE(test::Fails(rig.scheduler.Find(1)->failure(), absl::StatusCode::kDeadlineExceeded,
                          "9.000 ms away: it takes about 10.000 ms"));
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 3));
}

TEST(Deadlines, TheWorkAheadOnALaneCounts) {
  Crowd rig(kGpu);
  Estimates slow = Taking(10ms);
  for (SubmissionId id = 1; id <= 3; ++id) {
    rig.Add({.id = id, .queue = 1, .end_by = rig.now + 25ms}, &slow);
  }
  EXPECT_THAT(rig.issued, testing::ElementsAre(1, 2));
  EXPECT_TRUE(test::Fails(rig.results.at(3), absl::StatusCode::kDeadlineExceeded));
}

TEST(Deadlines, AnEstimateThatDropsEverythingIsPutToTheTest) {
  Crowd rig(kOneLane);
  Estimates stale = Taking(1s);
  for (SubmissionId id = 0; id <= Estimate::kMostRefusals; ++id) {
    rig.Add({.id = id, .end_by = rig.now + 1ms}, &stale);
  }
  EXPECT_THAT(rig.issued, testing::ElementsAre(Estimate::kMostRefusals));
}

TEST(Batcher, LooksOnlyAtModulesThatHaveChanged) {
  Batcher batcher;
  std::deque<Membership> modules;
  size_t told = 0;
  const auto count = [&](SubmissionId, Batcher::Role) { ++told; };
  for (SubmissionId id = 0; id < 100; ++id) {
    batcher.Add({0, id}, 0, id, modules.emplace_back(std::make_shared<Policy>()), Time());
    batcher.Review(Time(), count);
  }
  EXPECT_EQ(told, 100);
}

}  // namespace
}  // namespace shunter::scheduler
