#include <algorithm>
#include <atomic>

#include "base/file.h"
#include "base/relay.h"
#include "base/task_runner.h"
#include "base/timeline.h"
#include "tests/support/status_matchers.h"

namespace shunter {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(Timeline, ReleasesWaitersInOrderAndNeverFalls) {
  Timeline timeline;
  timeline.AddWaiter(7, 1);
  timeline.AddWaiter(3, 2);
  timeline.AddWaiter(UINT64_MAX, 3);
  EXPECT_THAT(timeline.Advance(7), ElementsAre(2, 1));
  EXPECT_THAT(timeline.Advance(4), IsEmpty());
  EXPECT_EQ(timeline.value(), 7);
  EXPECT_FALSE(timeline.Outcome(8));
  EXPECT_THAT(timeline.Advance(UINT64_MAX), ElementsAre(3));
}

TEST(Timeline, KeepsItsFirstFailureAndItsEarlierValues) {
  Timeline timeline;
  timeline.Advance(2);
  timeline.AddWaiter(3, 1);
  EXPECT_THAT(timeline.Fail(absl::AbortedError("first")), ElementsAre(1));
  timeline.Fail(absl::InternalError("second"));
  timeline.Advance(9);
  EXPECT_EQ(timeline.Outcome(2), absl::OkStatus());
  EXPECT_EQ(timeline.Outcome(3), absl::AbortedError("first"));
}

TEST(Text, FromOutsideStaysOnOneShortLine) {
  EXPECT_EQ(Quote("a\"b\n\xff"), R"("a\"b\n\xff")");
  EXPECT_LT(Quote(std::string(100'000, 'x')).size(), 220);
  const std::string once = Printable("say \"hi\"\n\x1b\xff");
  EXPECT_EQ(once, R"(say "hi"\x0a\x1b\xff)");
  EXPECT_EQ(Printable(once), once);
  EXPECT_LT(Printable(std::string(100'000, '\n')).size(), 2020);
  const std::string shortened = Printable("where: " + std::string(100'000, '\n') + ": why");
  EXPECT_TRUE(shortened.starts_with("where: ") && shortened.ends_with(": why"));
  EXPECT_EQ(Printable(shortened), shortened);
}

TEST(Mapping, HugePagesKeepTheContentsAndStayShared) {
  for (const uint64_t size : {1, 2 << 20, (5 << 20) + 1}) {
    const UniqueFd memory = CreateSharedMemory("test", size).value();
    const Mapping plain = Mapping::Shared(memory.get(), size, Mapping::Access::kReadWrite).value();
    plain.bytes().front() = std::byte{7};
    ASSERT_OK_AND_ASSIGN(const Mapping huge, Mapping::SharedInHugePages(memory.get(), size));
    ASSERT_EQ(huge.bytes().size(), size);
    EXPECT_EQ(huge.bytes().front(), std::byte{7});
    huge.bytes().back() = std::byte{9};
    EXPECT_EQ(plain.bytes().back(), std::byte{9});
  }
}

TEST(TaskRunner, FinishesWhatItsTasksPostBeforeItIsDestroyed) {
  std::atomic<int> count = 0;
  {
    TaskRunner runner(2);
    for (int i = 0; i < 100; ++i) runner.Post([&] { runner.Post([&] { ++count; }); });
  }
  EXPECT_EQ(count, 100);
}

TEST(Relay, RunsJobsInOrderWhetherItSpinsOrSleeps) {
  for (const Duration spin : {Duration(0), Duration(std::chrono::microseconds(20))}) {
    std::vector<int> order;
    {
      Relay<int> relay(spin, [&](int job) { order.push_back(job); });
      for (int i = 0; i < 2000; ++i) {
        relay.Post(i);
        if (i > 1000) continue;
        while (!relay.idle()) std::this_thread::yield();
        ASSERT_EQ(order.size(), i + 1);
      }
    }
    EXPECT_EQ(order.size(), 2000);
    EXPECT_TRUE(std::ranges::is_sorted(order));
  }
}

}  // namespace
}  // namespace shunter
