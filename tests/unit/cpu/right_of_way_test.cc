#include "backends/cpu/right_of_way.h"

#include <atomic>
#include <thread>
#include <vector>

#include "backends/cpu/thread_pool.h"
#include "tests/support/status_matchers.h"

namespace shunter::cpu {
namespace {

TEST(RightOfWay, ALoopLeavesItsHelpersToUrgentWorkAndThenGoesOnWhereItStopped) {
  ThreadPool pool(3, {});
  RightOfWay way;
  std::vector<int> visits(10'000);
  std::atomic<uint64_t> visited = 0;
  std::thread lower([&] {
    Courtesy courtesy(way, /*attentive=*/true);
    const auto visit = [&](uint64_t begin, uint64_t end) {
      if (begin == 0) way.Claim();
      // No range ends before the claim is made.
      while (visited == 0 && !way.claimed()) std::this_thread::yield();
      for (uint64_t step = begin; step < end; ++step, ++visited) ++visits[step];
      return absl::OkStatus();
    };
    EXPECT_OK(pool.ParallelFor(visits.size(), visit, courtesy));
  });
  while (visited == 0) std::this_thread::yield();
  EXPECT_OK(pool.ParallelFor(1000, [](uint64_t, uint64_t) { return absl::OkStatus(); }));
  EXPECT_LT(visited, visits.size());
  way.Release();
  lower.join();
  EXPECT_THAT(visits, testing::Each(1));
}

TEST(RightOfWay, ALoopEndsEvenIfUrgentWorkNeverDoes) {
  ThreadPool pool(2, {});
  RightOfWay way;
  way.Claim();
  Courtesy courtesy(way, /*attentive=*/false);
  EXPECT_TRUE(courtesy.due());
  std::atomic<uint64_t> visited = 0;
  const auto visit = [&](uint64_t begin, uint64_t end) {
    visited += end - begin;
    return absl::OkStatus();
  };
  EXPECT_OK(pool.ParallelFor(100, visit, courtesy));
  EXPECT_EQ(visited, 100);
}

}  // namespace
}  // namespace shunter::cpu
