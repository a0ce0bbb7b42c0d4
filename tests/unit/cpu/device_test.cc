#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "backends/cpu/allocator.h"
#include "backends/cpu/kernel_loader.h"
#include "backends/cpu/pace.h"
#include "tests/unit/cpu/driver.h"

namespace shunter::cpu {
namespace {

using absl::StatusCode;
using test::Fails;
using testing::Each;
using testing::ElementsAre;

class CpuDevice : public testing::Test {
 protected:
  // A plan of one dispatch, whose first argument is binding 0.
  hal::Executable* Dispatch(const std::string& symbol, uint64_t size,
                            std::array<uint32_t, 3> grid = {1, 1, 1},
                            std::vector<hal::Argument> arguments = {}) {
    arguments.insert(arguments.begin(), hal::BufferArgument{Binding(0, size), true});
    kernels_.push_back(driver_.device().LoadKernel(SourceOf(symbol)).value());
    return driver_.Prepare({{"step", hal::Dispatch{0, grid, arguments}}},
                           {{kernels_.back().get()}});
  }

  Driver driver_;
  std::vector<std::unique_ptr<hal::Kernel>> kernels_;
};

TEST_F(CpuDevice, CallsEachWorkgroupOnce) {
  std::vector<int32_t> counters(37 * 11 * 5);
  hal::Executable* visit = Dispatch("visit", 4 * counters.size(), {37, 11, 5});
  for (int run = 0; run < 20; ++run) ASSERT_OK(driver_.Run(visit, {driver_.Import(counters)}));
  EXPECT_THAT(counters, Each(20));
}

TEST_F(CpuDevice, AnIndirectDispatchClampsTheCountsThatItFinds) {
  kernels_.push_back(driver_.device().LoadKernel(SourceOf("visit")).value());
  const auto visited = [&](std::vector<int32_t> counts) {
    const std::vector<int32_t> given = counts;
    std::vector<int32_t> counters(4 * 3 * 2);
    const hal::Dispatch dispatch = {
        0, {4, 3, 2}, {hal::BufferArgument{Binding(0, 96), true}}, Binding(1, 4 * counts.size())};
    EXPECT_OK(driver_.Run(driver_.Prepare({{"step", dispatch}}, {{kernels_.back().get()}}),
                          {driver_.Import(counters), driver_.Import(counts)}));
    EXPECT_EQ(counts, given);
    // The kernel numbers its workgroup by the grid that it is told of, so they leave no gaps.
    EXPECT_TRUE(std::ranges::is_sorted(counters, std::greater()));
    return std::ranges::count(counters, 1);
  };
  EXPECT_EQ(visited({3}), 3 * 3 * 2);
  EXPECT_EQ(visited({INT32_MAX, 2}), 4 * 2 * 2);
  EXPECT_EQ(visited({2, 9, 1}), 2 * 3 * 1);
  EXPECT_EQ(visited({0}), 0);
  EXPECT_EQ(visited({2, 2, -1}), 0);
}

TEST_F(CpuDevice, OnlyWorkIssuedWhileTimingIsOnHasTimes) {
  const Time before = Clock::now();
  for (const bool on : {false, true, false}) {
    driver_.device().TimeWork(on);
    ASSERT_OK(driver_.Wait(driver_.Issue(0, {})));
  }
  const std::vector<hal::Completion>& ended = driver_.Poll();
  ASSERT_TRUE(!ended[0].times && ended[1].times && !ended[2].times);
  EXPECT_TRUE(std::ranges::is_sorted(
      std::array{before, ended[1].times->first, ended[1].times->second, Clock::now()}));
}

TEST_F(CpuDevice, PassesEveryKindOfArgument) {
  std::vector<double> seen(8);
  ASSERT_OK(driver_.Run(Dispatch("echo", 64, {1, 1, 1}, {-3, int64_t{1} << 40, 0.5F, 0.1, nullptr}),
                        {driver_.Import(seen)}));
  EXPECT_THAT(seen, ElementsAre(1, 6, 64, -3, 0x1p40, 0.5, 0.1, 1));
}

TEST_F(CpuDevice, AKernelErrorFailsOnlyItsOwnIssue) {
  std::vector<uint8_t> bytes(2);
  const hal::Memory* memory = driver_.Import(bytes).memory;
  const hal::Ticket bad = driver_.Issue(
      0,
      {hal::Run{Dispatch("fail_in_fifth", 0, {100, 1, 1}), {{}}}, hal::Clear{{memory, 0, 1}, 1}});
  const hal::Ticket good = driver_.Issue(0, {hal::Clear{{memory, 1, 1}, 2}});
  EXPECT_TRUE(Fails(driver_.Wait(bad), StatusCode::kAborted,
                    "m/e: step: kernel \"fail_in_fifth\" returned error 42 in workgroup [5,0,0]"));
  EXPECT_OK(driver_.Wait(good));
  EXPECT_THAT(bytes, ElementsAre(0, 2));
  EXPECT_OK(driver_.device().health());
}

TEST_F(CpuDevice, LanesProgressWhileOneHoldsEveryThread) {
  std::vector<int32_t> words = {1, 0};
  const hal::Ticket held =
      driver_.Issue(0, {hal::Run{Dispatch("gate", 8, {256, 1, 1}), {driver_.Import(words)}}});
  const hal::Ticket behind = driver_.Issue(0, {});
  std::vector<int32_t> counters(1000);
  EXPECT_OK(driver_.Wait(driver_.Issue(
      1, {hal::Run{Dispatch("visit", 4000, {1000, 1, 1}), {driver_.Import(counters)}}})));
  EXPECT_THAT(counters, Each(1));
  std::vector<uint8_t> large(5 << 20);
  const uint32_t copy_lane = driver_.device().info().capabilities.compute_lanes;
  EXPECT_OK(driver_.Wait(driver_.Issue(copy_lane, {hal::Clear{driver_.Import(large), 7}})));
  EXPECT_TRUE(large == std::vector<uint8_t>(large.size(), 7));
  EXPECT_FALSE(driver_.Ended(behind));

  std::atomic_ref<int32_t>(words[0]).store(0);
  EXPECT_OK(driver_.Wait(behind));
  EXPECT_EQ(driver_.Poll().at(2).ticket, held);
}

TEST_F(CpuDevice, TinyTransfersEndWithinIssueButAFirstRunDoesNot) {
  std::vector<int32_t> from = {0, 9};
  std::vector<int32_t> to(2);
  EXPECT_TRUE(
      driver_.Ended(driver_.Issue(0, {hal::Transfer{driver_.Import(from), driver_.Import(to)},
                                      hal::Transfer{}, hal::Clear{}})));
  EXPECT_EQ(to, from);
  ASSERT_OK(driver_.Run(Dispatch("gate", 8), {driver_.Import(to)}));
  EXPECT_NE(to[1], gettid());
}

TEST(Pace, TrustComesAfterSeveralQuickRunsAndIsLostAtOnce) {
  Pace pace;
  const auto runs_until_quick = [&] {
    int runs = 0;
    for (; !pace.quick(); ++runs) pace.Record(kQuick);
    return runs;
  };
  EXPECT_EQ(runs_until_quick(), 8);
  pace.Record(2 * kQuick);
  EXPECT_EQ(runs_until_quick(), 1);
  pace.Record(std::chrono::milliseconds(5));
  EXPECT_EQ(runs_until_quick(), 64);
}

TEST_F(CpuDevice, LanesKeepTheirScratchApart) {
  constexpr uint64_t kSize = 3 << 20;
  const hal::Range scratch = {.size = kSize};
  std::vector<uint8_t> words(8);
  hal::Executable* small = driver_.Prepare(
      {{"a", hal::Fill{{.size = 8}, 5}}, {"b", hal::Copy{{.size = 8}, Binding(0, 8)}}}, {}, 256);
  ASSERT_OK(driver_.Run(small, {driver_.Import(words)}));
  EXPECT_THAT(words, Each(5));

  hal::Executable* relay = driver_.Prepare({{"in", hal::Copy{Binding(0, kSize), scratch}},
                                            {"out", hal::Copy{scratch, Binding(1, kSize)}}},
                                           {}, kSize);
  std::vector<std::vector<uint8_t>> inputs;
  std::vector<std::vector<uint8_t>> outputs(6, std::vector<uint8_t>(kSize));
  std::vector<hal::Ticket> tickets;
  for (uint32_t i = 0; i < outputs.size(); ++i) {
    inputs.emplace_back(kSize, i + 1);
    tickets.push_back(driver_.Issue(
        i % 2, {hal::Run{relay, {driver_.Import(inputs[i]), driver_.Import(outputs[i])}}}));
  }
  for (const hal::Ticket ticket : tickets) EXPECT_OK(driver_.Wait(ticket));
  EXPECT_TRUE(inputs == outputs);
}

TEST_F(CpuDevice, MemoryIsZeroedAlignedAndBounded) {
  hal::Device& device = driver_.device();
  EXPECT_EQ(device.Allocate(0).value()->size(), 0);
  ASSERT_OK_AND_ASSIGN(const auto memory, device.Allocate(5000));
  const std::byte* bytes = AddressOf({memory.get(), 0, 5000});
  EXPECT_EQ(reinterpret_cast<uintptr_t>(bytes) % hal::kAlignment, 0);
  EXPECT_EQ(std::count(bytes, bytes + 5000, std::byte{0}), 5000);
  EXPECT_TRUE(Fails(device.Allocate(device.info().memory_bytes + 1), StatusCode::kResourceExhausted,
                    "cannot allocate"));
  EXPECT_TRUE(Fails(device.Allocate(UINT64_MAX), StatusCode::kResourceExhausted, "16.0 EiB"));
  EXPECT_TRUE(Fails(device.Prepare({.scratch_size = uint64_t{1} << 48}, {}),
                    StatusCode::kResourceExhausted, "of scratch"));
}

TEST_F(CpuDevice, WeightsAreNotCopied) {
  ASSERT_OK_AND_ASSIGN(const auto weight, driver_.device().LoadWeight(Library(1)));
  EXPECT_EQ(AddressOf({weight.get(), 0, 1}), Library(1).data());
  std::vector<char> magic(3);
  const hal::Copy copy = {{hal::Range::Space::kWeight, 0, 1, 3}, Binding(0, 3)};
  ASSERT_OK(driver_.Run(driver_.Prepare({{"copy", copy}}, {.weights = {weight.get()}}),
                        {driver_.Import(magic)}));
  EXPECT_THAT(magic, ElementsAre('E', 'L', 'F'));
}

TEST_F(CpuDevice, RefusesLibraryCallsThatItLacks) {
  EXPECT_TRUE(Fails(driver_.device().Prepare({.commands = {{"look", hal::Attention{}}}}, {}),
                    StatusCode::kFailedPrecondition, "look: a cpu device has no"));
}

TEST(CpuBackend, EachNumaNodeIsADevice) {
  setenv("HWLOC_SYNTHETIC", "pack:2 numa:1 core:2 pu:1", 1);
  const absl::Cleanup restore = [] { unsetenv("HWLOC_SYNTHETIC"); };
  ASSERT_EQ(GetBackend().count_devices().value(), 2);
  for (uint32_t index = 0; index < 2; ++index) {
    Driver driver(index);
    EXPECT_EQ(driver.device().info().numa_node, index);
    ASSERT_OK_AND_ASSIGN(const auto memory, driver.device().Allocate(16));
    std::vector<uint8_t> bytes(16);
    const hal::Span all = {memory.get(), 0, 16};
    ASSERT_OK(driver.Wait(
        driver.Issue(1, {hal::Clear{all, 3}, hal::Transfer{all, driver.Import(bytes)}})));
    EXPECT_THAT(bytes, Each(3));
  }
  EXPECT_TRUE(Fails(GetBackend().open({.index = 2}), StatusCode::kNotFound, "no cpu:2"));
  setenv("HWLOC_SYNTHETIC", "pack:1 [numa] [numa] core:2 pu:1", 1);
  EXPECT_EQ(GetBackend().count_devices().value(), 1) << "a node of memory alone is no device";
}

int VariantOf(const hal::Kernel& kernel) {
  return static_cast<const LoadedKernel&>(kernel).function(nullptr);
}

size_t CountKernelMappings() {
  const std::string maps = ReadFile("/proc/self/maps", 1 << 24).value();
  size_t count = 0;
  for (size_t at = 0; (at = maps.find("memfd:shunter-kernel", at + 1)) != std::string::npos;)
    ++count;
  return count;
}

TEST(KernelLoader, SharesAFileAndUnloadsItWithItsLastKernel) {
  KernelLoader loader(HostLevel());
  const size_t before = CountKernelMappings();
  auto first = loader.Load(SourceOf("visit")).value();
  const size_t loaded = CountKernelMappings();
  auto second = loader.Load(SourceOf("variant")).value();
  EXPECT_GT(loaded, before);
  EXPECT_EQ(CountKernelMappings(), loaded);
  first.reset();
  EXPECT_EQ(VariantOf(*second), 1);
  second.reset();
  EXPECT_EQ(CountKernelMappings(), before);
}

TEST(KernelLoader, ALibraryThatStaysLoadedIsNotTakenForTheNext) {
  KernelLoader loader(HostLevel());
  for (const int variant : {2, 1, 2, 1}) {
    EXPECT_EQ(VariantOf(*loader.Load(SourceOf("variant", variant)).value()), variant);
  }
}

TEST(KernelLoader, TakesTheHighestLevelThatRuns) {
  if (!LevelNamed("x86-64")) GTEST_SKIP() << "only x86-64 has levels";
  hal::KernelSource source = SourceOf("variant");
  source.code[0].architecture = "x86-64-v2";
  source.code.push_back({.architecture = "x86-64-v4", .bytes = Library(2), .symbol = "variant"});
  EXPECT_EQ(VariantOf(*KernelLoader(Level::kV4).Load(source).value()), 2);
  EXPECT_EQ(VariantOf(*KernelLoader(Level::kV3).Load(source).value()), 1);
  EXPECT_TRUE(Fails(KernelLoader(Level::kBaseline).Load(source), StatusCode::kFailedPrecondition,
                    "has code for x86-64-v2, x86-64-v4, and this processor is x86-64"));
}

TEST(KernelLoader, NamesWhatIsWrongWithBadCode) {
  KernelLoader loader(HostLevel());
  EXPECT_TRUE(Fails(loader.Load(SourceOf("absent")), StatusCode::kInvalidArgument,
                    "no function \"absent\""));
  hal::KernelSource source = SourceOf("variant");
  source.code[0].bytes = source.code[0].bytes.subspan(1);
  EXPECT_TRUE(Fails(loader.Load(source), StatusCode::kFailedPrecondition,
                    "kernel \"variant\": cannot load"));
}

}  // namespace
}  // namespace shunter::cpu
