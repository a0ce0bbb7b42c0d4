// The budget, and scratch that lanes share.

#include <atomic>
#include <thread>

#include "tests/unit/cpu/driver.h"

namespace shunter::cpu {
namespace {

constexpr uint64_t kMiB = 1 << 20;

TEST(CpuBudget, CountsAllButImportedMemory) {
  Driver driver(0, /*memory_budget=*/16 * kMiB);
  hal::Device& device = driver.device();
  std::vector<std::byte> bytes(2 * kMiB);
  driver.Import(bytes);
  {
    ASSERT_OK_AND_ASSIGN(const auto plain, device.Allocate(kMiB - 1));
    ASSERT_OK_AND_ASSIGN(const auto shared, device.AllocateShared(4 * kMiB));
    ASSERT_OK_AND_ASSIGN(const auto weight, device.LoadWeight(bytes));
    ASSERT_OK_AND_ASSIGN(const auto program, device.Prepare({.scratch_size = 8 * kMiB}, {}));
    EXPECT_EQ(device.bytes_in_use(), 15 * kMiB);
    const auto refused = [](const auto& result) {
      return test::Fails(result, absl::StatusCode::kResourceExhausted,
                         "1.0 MiB of its 16.0 MiB budget is free");
    };
    EXPECT_TRUE(refused(device.Allocate(2 * kMiB)));
    EXPECT_TRUE(refused(device.AllocateShared(2 * kMiB)));
    EXPECT_TRUE(refused(device.LoadWeight(bytes)));
    EXPECT_TRUE(refused(device.Prepare({.scratch_size = 10 * kMiB}, {})));
    EXPECT_OK(device.Prepare({.scratch_size = 8 * kMiB}, {}));
  }
  EXPECT_EQ(device.bytes_in_use(), 0);
}

// Lane 0 marks its scratch, waits at a gate, and then reports what the scratch holds. Lane 1
// overwrites its own meanwhile.
class CpuScratch {
 public:
  static constexpr uint64_t kSize = 4 * kMiB;

  explicit CpuScratch(uint64_t budget) : driver(0, budget) {
    const hal::Range scratch = {.size = 4};
    const hal::Range mark = {hal::Range::Space::kBinding, 0, 8, 4};
    const hal::Range open_gate = {hal::Range::Space::kBinding, 0, 16, 8};
    hal::Executable* holder =
        driver.Prepare({{"mark", hal::Fill{scratch, 1}},
                        {"arrive", hal::Dispatch{.arguments = {hal::BufferArgument{open_gate}}}},
                        {"wait", hal::Dispatch{.arguments = {hal::BufferArgument{Binding(0, 8)}}}},
                        {"report", hal::Copy{scratch, mark}}},
                       {{gate_.get()}}, kSize);
    hal::Executable* other = driver.Prepare({{"spoil", hal::Fill{scratch, 2}}}, {}, kSize);
    EXPECT_EQ(driver.device().bytes_in_use(), kSize);
    first = driver.Issue(0, {hal::Run{holder, {driver.Import(words_)}}});
    while (std::atomic_ref(words_[5]).load() == 0) std::this_thread::yield();
    second = driver.Issue(1, {hal::Run{other}});
  }

  void OpenGateAndCheck() {
    std::atomic_ref(words_[0]).store(0);
    EXPECT_OK(driver.Wait(first));
    EXPECT_OK(driver.Wait(second));
    EXPECT_EQ(words_[2], 0x01010101);
  }

  Driver driver;
  hal::Ticket first;
  hal::Ticket second;

 private:
  std::unique_ptr<hal::Kernel> gate_ = driver.device().LoadKernel(SourceOf("gate")).value();
  std::vector<int32_t> words_ = {1, 0, 0, 0, 0, 0};
};

TEST(CpuBudget, ALaneThatOverlapsGetsScratchWhichTrimTakesBack) {
  CpuScratch lanes(0);
  EXPECT_OK(lanes.driver.Wait(lanes.second));
  EXPECT_EQ(lanes.driver.device().bytes_in_use(), 2 * CpuScratch::kSize);
  lanes.driver.device().Trim();
  EXPECT_EQ(lanes.driver.device().bytes_in_use(), CpuScratch::kSize);
  lanes.OpenGateAndCheck();
}

TEST(CpuBudget, LanesTakeTurnsWhenThereIsNoRoomForMoreScratch) {
  CpuScratch lanes(6 * kMiB);
  EXPECT_FALSE(lanes.driver.Ended(lanes.second));
  lanes.OpenGateAndCheck();
  EXPECT_EQ(lanes.driver.device().bytes_in_use(), CpuScratch::kSize);
}

}  // namespace
}  // namespace shunter::cpu
