#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <latch>

#include "backends/cpu/backend.h"
#include "backends/cpu/system_limits.h"
#include "backends/cpu/thread_pool.h"
#include "tests/support/status_matchers.h"

namespace shunter::cpu {
namespace {

TEST(ThreadPool, SeveralCallersEachCoverTheirRange) {
  ThreadPool pool(4, {});
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int count = 0; count < 200; ++count) {
        std::vector<int> visits(count);
        EXPECT_OK(pool.ParallelFor(count, [&](uint64_t begin, uint64_t end) {
          for (; begin < end; ++begin) ++visits[begin];
          return absl::OkStatus();
        }));
        ASSERT_EQ(std::ranges::count(visits, 1), count);
      }
    });
  }
}

TEST(ThreadPool, EveryCoreJoinsIn) {
  ThreadPool pool(4, {.shares_core = [](size_t core) { return core == 0; }});
  for (int round = 0; round < 20; ++round) {
    std::latch together(4);
    EXPECT_OK(pool.ParallelFor(4, [&](uint64_t, uint64_t) {
      together.arrive_and_wait();
      return absl::OkStatus();
    }));
  }
}

TEST(ThreadPool, AFailureStopsTheLoop) {
  ThreadPool pool(3, {});
  std::atomic<int> calls = 0;
  const absl::Status status = pool.ParallelFor(uint64_t{1} << 48, [&](uint64_t, uint64_t) {
    ++calls;
    return absl::AbortedError("stop");
  });
  EXPECT_EQ(status, absl::AbortedError("stop"));
  EXPECT_LE(calls, 3);
}

TEST(Quota, IsSharedAmongNodesByTheirCores) {
  EXPECT_EQ(ShareOfQuota(UINT64_MAX, 16, 32), 16);
  EXPECT_EQ(ShareOfQuota(3, 16, 16), 3);
  EXPECT_EQ(ShareOfQuota(8, 24, 32), 6);
  EXPECT_EQ(ShareOfQuota(1, 16, 32), 1);
}

// Ends the process with the one CPU that it is left on, plus 10.
[[noreturn]] void MoveAndExit(int node) {
  setenv("HWLOC_SYNTHETIC", "pack:2 numa:1 core:1 pu:1", 1);
  setenv("HWLOC_THISSYSTEM", "1", 1);
  MoveToNode(node);
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof(cpus), &cpus);
  std::_Exit(CPU_COUNT(&cpus) == 1 ? 10 + sched_getcpu() : 0);
}

TEST(NodeDeathTest, AWorkerMovesToItsCardsNodeIfThatIsKnown) {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof(cpus), &cpus);
  if (!CPU_ISSET(0, &cpus) || !CPU_ISSET(1, &cpus)) GTEST_SKIP() << "it needs CPUs 0 and 1";
  EXPECT_EXIT(MoveAndExit(1), testing::ExitedWithCode(11), "");
  EXPECT_EXIT(MoveAndExit(-1), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(MoveAndExit(7), testing::ExitedWithCode(0), "");
}

class SystemLimits : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "/limits-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    root_ = pattern;
    Write("proc/meminfo", "MemTotal:   1000 kB\nMemFree:  5 kB\nMemAvailable:    600 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  std::filesystem::path root_;
};

TEST_F(SystemLimits, AreTheMachinesWithoutGroups) {
  EXPECT_EQ(ReadMemoryLimits(root_).total, 1024000);
  EXPECT_EQ(ReadMemoryLimits(root_).available, 614400);
  EXPECT_EQ(ReadCpuQuota(root_), UINT64_MAX);
}

TEST_F(SystemLimits, AParentGroupCountsAndItsFileCacheIsAvailable) {
  Write("proc/self/cgroup", "0::/pod/box\n");
  Write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pod/memory.max", "5000\n");
  Write("sys/fs/cgroup/pod/memory.current", "4000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n");
  Write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(ReadMemoryLimits(root_).total, 5000);
  EXPECT_EQ(ReadMemoryLimits(root_).available, 1300);
  EXPECT_EQ(ReadCpuQuota(root_), 3);
}

TEST_F(SystemLimits, VersionOneGroupsCount) {
  Write("proc/self/cgroup", "4:memory:/box\n3:cpu,cpuacct:/box\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "6000\n");
  Write("sys/fs/cgroup/cpu/box/cpu.cfs_quota_us", "50000\n");
  Write("sys/fs/cgroup/cpu/box/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(ReadMemoryLimits(root_).available, 0);
  EXPECT_EQ(ReadCpuQuota(root_), 1);
}

}  // namespace
}  // namespace shunter::cpu
