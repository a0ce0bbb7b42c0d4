// The device on the stand-in driver, which has memory but runs no kernels.

#include "backends/cuda/device.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "tests/support/scratch_directory.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda {
namespace {

using test::Fails;
using enum absl::StatusCode;

constexpr uint64_t kMiB = 1 << 20;

std::unique_ptr<Device> Open(const hal::DeviceOptions& options) {
  setenv("SHUNTER_CUDA_LIBRARY_PATH", STAND_IN_FOLDER, 1);
  return Device::Open(options, {.scratch_rest = {}}).value();
}

std::vector<hal::Completion> Collect(Device& device, size_t count) {
  std::vector<hal::Completion> completions;
  while (completions.size() < count) device.Poll(completions);
  for (const hal::Completion& completion : completions) EXPECT_OK(completion.status);
  return completions;
}

TEST(CudaDevice, BudgetCountsAllButImportedMemory) {
  const auto device = Open({.memory_budget = 16 * kMiB});
  std::vector<std::byte> bytes(2 * kMiB);
  {
    ASSERT_OK_AND_ASSIGN(const auto imported, device->ImportHost(bytes));
    ASSERT_OK_AND_ASSIGN(const auto plain, device->Allocate(kMiB - 1));
    ASSERT_OK_AND_ASSIGN(const auto shared, device->AllocateShared(3 * kMiB - 1));
    ASSERT_OK_AND_ASSIGN(const auto weight, device->LoadWeight(bytes));
    ASSERT_OK_AND_ASSIGN(const auto program, device->Prepare({.scratch_size = 9 * kMiB}, {}));
    EXPECT_EQ(device->bytes_in_use(), 15 * kMiB);
    const auto refused = [](const auto& result) {
      return Fails(result, kResourceExhausted, "needs 2.0 MiB; 1.0 MiB of its 16.0 MiB budget");
    };
    EXPECT_TRUE(refused(device->Allocate(2 * kMiB)));
    EXPECT_TRUE(refused(device->AllocateShared(2 * kMiB)));
    EXPECT_TRUE(refused(device->LoadWeight(bytes)));
    EXPECT_TRUE(refused(device->Prepare({.scratch_size = 11 * kMiB}, {})));
    EXPECT_OK(device->Prepare({.scratch_size = 10 * kMiB}, {})) << "scratch grows in place";
  }
  EXPECT_EQ(device->bytes_in_use(), 0);
}

TEST(CudaDevice, ScratchGrowsOnlyWhenLanesOverlapAndTrimTakesItBack) {
  const auto device = Open({});
  ASSERT_OK_AND_ASSIGN(const auto program, device->Prepare({.scratch_size = 4 * kMiB}, {}));
  const std::array<hal::Operation, 1> run = {hal::Run{program.get()}};
  for (uint32_t lane = 0; lane < 4; ++lane) {
    device->Issue(lane, {}, run);
    Collect(*device, 1);
  }
  EXPECT_EQ(device->bytes_in_use(), 4 * kMiB);
  device->Issue(0, {}, run);
  device->Issue(1, {}, run);
  Collect(*device, 2);
  while (device->bytes_in_use() < 8 * kMiB) std::this_thread::yield();
  device->Trim();
  EXPECT_EQ(device->bytes_in_use(), 4 * kMiB);
  device->Issue(1, {}, run);
  Collect(*device, 1);
}

TEST(CudaDevice, AnUrgentLaneGetsScratchOfItsOwnWithoutHavingWaited) {
  const auto device = Open({.urgent_lanes = true});
  ASSERT_OK_AND_ASSIGN(const auto program, device->Prepare({.scratch_size = 4 * kMiB}, {}));
  const std::array<hal::Operation, 1> run = {hal::Run{program.get()}};
  device->Issue(device->info().capabilities.compute_lanes - 1, {}, run);
  Collect(*device, 1);
  while (device->bytes_in_use() < 8 * kMiB) std::this_thread::yield();
}

TEST(CudaDevice, AReserveThatTheDriverRefusesHarmsNothing) {
  const auto device = Open({.urgent_lanes = true, .reserved_percent = 99});
  EXPECT_FALSE(device->info().capabilities.reserves);
  for (uint32_t lane = 0; lane <= 8; ++lane) device->Issue(lane, {}, {});
  Collect(*device, 9);
}

// Issues a program of two kernels on each lane in turn, as work that yields unless the lane is
// urgent, and gives what the driver was asked to launch.
std::vector<std::string> LaunchesFor(Device& device, const std::vector<uint32_t>& lanes) {
  const test::ScratchDirectory folder;
  const std::filesystem::path list = folder.path / "launches";
  setenv("STAND_IN_LAUNCHES", list.c_str(), 1);
  const hal::Fill fill = {{hal::Range::Space::kScratch, 0, 0, 0}};
  const auto program =
      device.Prepare({.commands = {{"one", fill}, {"two", fill, {0}}}}, {}).value();
  const std::array<hal::Operation, 1> run = {hal::Run{program.get()}};
  for (const uint32_t lane : lanes) {
    const bool urgent = lane >= Settings().compute_lanes;
    device.YieldWork(urgent ? std::nullopt : std::optional<Duration>(std::chrono::seconds(1)));
    device.Issue(lane, {}, run);
  }
  Collect(device, lanes.size());
  unsetenv("STAND_IN_LAUNCHES");
  std::vector<std::string> lines;
  std::ifstream file(list);
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

TEST(CudaDevice, YieldPointsHoldOnlyWhileAnUrgentLaneHasWork) {
  const auto device = Open({.urgent_lanes = true});
  EXPECT_THAT(LaunchesFor(*device, {4, 0}),
              testing::ElementsAre("move_bytes on a high stream", "move_bytes on a high stream",
                                   "move_bytes on a stream", "give_way, held, on a stream",
                                   "move_bytes on a stream"));
  EXPECT_THAT(LaunchesFor(*device, {0}), testing::Contains("give_way on a stream"));
}

TEST(CudaDevice, OnlyUrgentLanesReachAReserve) {
  const auto device = Open({.urgent_lanes = true, .reserved_percent = 12});
  EXPECT_TRUE(device->info().capabilities.reserves);
  EXPECT_THAT(LaunchesFor(*device, {0, 3}),
              testing::Each(testing::EndsWith("116 multiprocessors")));
  EXPECT_THAT(LaunchesFor(*device, {7}),
              testing::ElementsAre("move_bytes on a high stream", "move_bytes on a high stream"));
}

TEST(CudaDevice, OnlyWorkIssuedWhileTimingIsOnHasTimes) {
  const auto device = Open({});
  const Time before = Clock::now();
  for (const bool on : {false, true, true, false}) {
    device->TimeWork(on);
    device->Issue(0, {}, {});
  }
  const std::vector<hal::Completion> ended = Collect(*device, 4);
  ASSERT_TRUE(!ended[0].times && ended[1].times && ended[2].times && !ended[3].times);
  EXPECT_TRUE(std::ranges::is_sorted(std::array{before, ended[1].times->first,
                                                ended[1].times->second, ended[2].times->first,
                                                ended[2].times->second, Clock::now()}));
}

TEST(CudaDevice, AFlowThatTheDriverRefusesHarmsNothing) {
  const auto device = Open({});
  EXPECT_TRUE(Fails(device->PrepareFlow({.stages = {{.next = 1}}}), kInternal, "cuGraphCreate"));
  EXPECT_OK(device->health());
}

TEST(CudaDevice, PlainReplayRunsNoFlows) {
  const auto device = Open({.plain_replay = true});
  EXPECT_FALSE(device->info().capabilities.runs_flows);
  EXPECT_TRUE(Fails(device->PrepareFlow({}), kFailedPrecondition, "tests no conditions"));
}

}  // namespace
}  // namespace shunter::cuda
