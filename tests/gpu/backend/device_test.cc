// The device as a worker uses it: memory, kernels, graphs, lanes and faults.

#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/gpu/backend/rig.h"
#include "tests/support/scratch_directory.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda::rig {
namespace {

using test::Fails;
using enum absl::StatusCode;

TEST(Device, NewMemoryIsZeroedEvenWhenReused) {
  Rig rig;
  for (int round = 0; round < 3; ++round) {
    ASSERT_OK_AND_ASSIGN(const auto memory, rig.device().Allocate(kBytes));
    const hal::Span span = {memory.get(), 0, kBytes};
    EXPECT_EQ(rig.Read(span), All(0));
    rig.Issue(0, hal::Clear{span, 0xff});
    EXPECT_EQ(rig.Read(span), All(~0U));
  }
}

TEST(Device, WhatDoesNotFitIsRefusedAndTheDeviceGoesOn) {
  Rig rig;
  const uint64_t size = 2 * rig.device().info().memory_bytes;
  EXPECT_TRUE(Fails(rig.device().Allocate(size), kResourceExhausted, "is free"));
  EXPECT_TRUE(Fails(rig.Prepare(PlanOf({}, size)), kResourceExhausted, "scratch"));
  EXPECT_EQ(rig.Read(rig.Buffer()), All(0));
}

TEST(Device, RepeatedRunsReplayAGraph) {
  Rig rig;
  ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(50)));
  const hal::Span in = rig.Buffer();
  const hal::Span out = rig.Buffer();
  while (rig.device().replay_counts().cached < 3) {
    rig.Issue(0, hal::Clear{out});
    rig.Issue(0, hal::Run{chain, {in, out}});
    ASSERT_EQ(rig.Read(out), All(50));
  }
}

TEST(Device, PatchingAGraphLeavesEarlierLaunchesAlone) {
  Rig rig({.most_graphs = 2});
  ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(50)));
  std::vector<hal::Span> buffers(9);
  for (hal::Span& buffer : buffers) buffer = rig.Buffer();
  while (rig.device().replay_counts().patched < 20) {
    for (const hal::Span& buffer : buffers) rig.Issue(0, hal::Clear{buffer});
    for (size_t i = 1; i < buffers.size(); ++i) {
      rig.Issue(0, hal::Run{chain, {buffers[i - 1], buffers[i]}});
    }
    for (size_t i = 0; i < buffers.size(); ++i) ASSERT_EQ(rig.Read(buffers[i]), All(50 * i));
  }
}

TEST(Device, YieldingAndUrgentRunsAreRightWithOrWithoutAReserve) {
  constexpr uint32_t kUrgentLane = Settings().compute_lanes;
  for (const uint32_t percent : {0, 25}) {
    Rig rig({}, {.urgent_lanes = true, .reserved_percent = percent});
    EXPECT_EQ(rig.device().info().capabilities.reserves, percent > 0);
    ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(50)));
    const hal::Span in = rig.Buffer();
    const std::array outs = {rig.Buffer(), rig.Buffer(), rig.Buffer()};
    for (size_t round = 0; rig.device().replay_counts().cached < 100; ++round) {
      ASSERT_LT(round, 5000) << "no graph is replayed with a reserve of " << percent;
      const hal::Span& lower = outs[round % 2];
      rig.Issue(0, hal::Clear{lower});
      rig.device().YieldWork(std::chrono::milliseconds(1));
      rig.Issue(0, hal::Run{chain, {in, lower}});
      rig.device().YieldWork(std::nullopt);
      rig.Issue(kUrgentLane, hal::Clear{outs[2]});
      rig.Issue(kUrgentLane, hal::Run{chain, {in, outs[2]}});
      ASSERT_OK(rig.Finish());
      ASSERT_EQ(rig.Read(lower), All(50));
      ASSERT_EQ(rig.Read(outs[2]), All(50));
    }
  }
}

TEST(Device, PlainReplayUsesNoGraph) {
  Rig rig({}, {.plain_replay = true});
  ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(50)));
  const hal::Span in = rig.Buffer();
  const hal::Span out = rig.Buffer();
  for (int round = 0; round < 20; ++round) rig.Issue(0, hal::Run{chain, {in, out}});
  EXPECT_EQ(rig.Read(out), All(50));
  EXPECT_EQ(rig.device().replay_counts().stepwise, 20);
}

TEST(Device, ParallelBranchesAllFinish) {
  constexpr uint32_t kBranches = 3;
  constexpr uint32_t kLength = 10;
  std::vector<hal::Command> commands;
  for (uint32_t branch = 0; branch < kBranches; ++branch) {
    const hal::Range own = Scratch(branch * kBytes);
    commands.push_back(Add(Binding(0), own, 1));
    for (uint32_t step = 1; step < kLength; ++step) {
      commands.push_back(Add(own, own, branch, {branch * kLength + step - 1}));
    }
  }
  const hal::Range whole = {Space::kBinding, 1, 0, kBranches * kBytes};
  commands.push_back(
      {"gather", hal::Copy{{Space::kScratch, 0, 0, whole.size}, whole}, {9, 19, 29}});
  Rig rig;
  ASSERT_OK_AND_ASSIGN(hal::Executable * fork, rig.Prepare(PlanOf(commands, whole.size)));
  const hal::Span in = rig.Buffer();
  const hal::Span out = rig.Buffer(whole.size);
  while (rig.device().replay_counts().cached < 3) {
    rig.Issue(0, hal::Run{fork, {in, out}});
    for (uint32_t branch = 0; branch < kBranches; ++branch) {
      ASSERT_EQ(rig.Read({out.memory, branch * kBytes, kBytes}), All(1 + 9 * branch));
    }
  }
}

// With scratch of their own as it comes, and taking turns in one block for ever.
TEST(Device, LanesKeepTheirScratchApartAndHonourWaits) {
  for (const uint64_t most_lane_scratch : {kBytes, uint64_t{0}}) {
    Rig rig({.most_lane_scratch = most_lane_scratch});
    ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(200)));
    std::array<hal::Span, 6> buffers;
    for (hal::Span& buffer : buffers) buffer = rig.Buffer();
    const hal::Ticket first = rig.Issue(0, hal::Run{chain, {buffers[0], buffers[1]}});
    rig.Issue(1, hal::Clear{buffers[2], 1});
    const hal::Ticket second = rig.Issue(1, hal::Run{chain, {buffers[2], buffers[3]}});
    rig.Issue(2, hal::Run{chain, {buffers[1], buffers[4]}}, {first});
    rig.Issue(3, hal::Run{chain, {buffers[3], buffers[5]}}, {second});
    EXPECT_EQ(rig.Read(buffers[4]), All(400));
    EXPECT_EQ(rig.Read(buffers[5]), All(0x01010101 + 400));
  }
}

TEST(Device, GraphsStayRightWhileScratchComesAndGoes) {
  Rig rig({.scratch_rest = {}});
  ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(100)));
  const uint64_t one_block = rig.device().bytes_in_use();
  std::array<hal::Span, 8> buffers;
  for (hal::Span& buffer : buffers) buffer = rig.Buffer();
  const uint64_t least = rig.device().bytes_in_use();
  const auto overlap = [&] {
    for (uint32_t lane = 0; lane < 4; ++lane) {
      rig.Issue(lane, hal::Clear{buffers[lane], static_cast<uint8_t>(lane)});
      rig.Issue(lane, hal::Run{chain, {buffers[lane], buffers[4 + lane]}});
    }
    for (uint32_t lane = 0; lane < 4; ++lane) {
      EXPECT_EQ(rig.Read(buffers[4 + lane]), All(lane * 0x01010101 + 100));
      rig.Issue(0, hal::Clear{buffers[4 + lane]});
    }
    EXPECT_OK(rig.Finish());
  };
  for (int round = 0; round < 3; ++round) {
    while (rig.device().bytes_in_use() < least + 3 * one_block) overlap();
    for (const uint64_t cached = rig.device().replay_counts().cached;
         rig.device().replay_counts().cached < cached + 40;) {
      overlap();
    }
    rig.device().Trim();
    EXPECT_EQ(rig.device().bytes_in_use(), least);
  }
  std::atomic<bool> trimmed = false;
  const std::jthread trimmer([&] {
    for (int round = 0; round < 200; ++round) rig.device().Trim();
    trimmed = true;
  });
  while (!trimmed) overlap();
}

TEST(Device, AGraphServesNewMemoryAtAnOldAddress) {
  Rig rig;
  ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(50)));
  for (uint8_t byte = 0; rig.device().replay_counts().cached < 10; byte = (byte + 1) % 100) {
    ASSERT_OK_AND_ASSIGN(const auto memory, rig.device().Allocate(2 * kBytes));
    const hal::Span in = {memory.get(), 0, kBytes};
    const hal::Span out = {memory.get(), kBytes, kBytes};
    rig.Issue(0, hal::Clear{in, byte});
    rig.Issue(0, hal::Run{chain, {in, out}});
    ASSERT_EQ(rig.Read(out), All(byte * 0x01010101 + 50));
  }
}

TEST(Device, TimedWorkIsInOrderAcrossLanes) {
  for (const uint32_t streak : {0, 1000}) {
    Rig rig({.streak_for_relay = streak});
    ASSERT_OK_AND_ASSIGN(hal::Executable * chain, rig.Prepare(Chain(200)));
    const hal::Run run = {chain, {rig.Buffer(), rig.Buffer()}};
    rig.device().TimeWork(true);
    std::vector<Time> times = {Clock::now()};
    rig.Issue(1, run, {rig.Issue(0, run)});
    rig.device().TimeWork(false);
    rig.Issue(2, run);
    ASSERT_OK(rig.Finish());
    std::vector<hal::Completion> completions = rig.completions();
    std::ranges::sort(completions, {}, [](const auto& ended) { return ended.ticket.lane; });
    for (const hal::Completion& ended : completions) {
      ASSERT_EQ(ended.times.has_value(), ended.ticket.lane < 2);
      if (!ended.times) continue;
      EXPECT_LT(ended.times->first, ended.times->second);
      times.insert(times.end(), {ended.times->first, ended.times->second});
    }
    times.push_back(Clock::now());
    EXPECT_TRUE(std::ranges::is_sorted(times));
  }
}

TEST(Device, LaunchesKeepTheirOrderAsTheyMoveBetweenThreads) {
  for (const uint32_t streak : {0, 2, 8}) {
    Rig rig({.streak_for_relay = streak});
    ASSERT_OK_AND_ASSIGN(hal::Executable * add,
                         rig.Prepare(PlanOf({Add(Binding(0), Binding(1), 1)})));
    const std::array buffers = {rig.Buffer(), rig.Buffer()};
    for (int round = 0; round < 3; ++round) {
      std::vector<hal::Ticket> last;
      for (uint32_t step = 0; step < 100; ++step) {
        last = {rig.Issue(step / 7 % 3, hal::Run{add, {buffers[step % 2], buffers[1 - step % 2]}},
                          last)};
      }
      EXPECT_EQ(rig.Read(buffers[0]), All(100 * (round + 1)));
    }
  }
}

TEST(Device, CopiesAndFillsAtAnyAlignment) {
  Rig rig;
  const auto part = [](uint32_t index, uint64_t offset, uint64_t size) {
    return hal::Range{Space::kBinding, index, offset, size};
  };
  ASSERT_OK_AND_ASSIGN(
      hal::Executable * moves,
      rig.Prepare(PlanOf({{"fill", hal::Fill{part(0, 0, 37), 7}},
                          {"copy", hal::Copy{part(0, 35, 3), part(1, 1, 3)}, {0}},
                          {"copy", hal::Copy{part(0, 16, 22), part(1, 16, 22)}, {0}}})));
  const hal::Span out = rig.Buffer();
  rig.Issue(0, hal::Run{moves, {rig.Buffer(), out}});
  std::vector<uint32_t> expected = All(0);
  expected[0] = 0x00070700;
  std::fill_n(expected.begin() + 4, 5, 0x07070707);
  expected[9] = 7;
  EXPECT_EQ(rig.Read(out), expected);
}

TEST(Device, AlgorithmsAreTimedOnceAndRememberedOnDisk) {
  const test::ScratchDirectory directory;
  const auto matrix = [](hal::Range range) {
    range.size = 2 * 8 * 8;
    return hal::View{range, DataType::kF16, {1, 8, 8}, {64, 8, 1}};
  };
  const hal::Plan plan =
      PlanOf({{"gemm", hal::Gemm{matrix(Binding(0)), matrix(Binding(0)), matrix(Binding(1))}}});
  const auto timed = [&] {
    Rig rig({}, {.cache_directory = directory.path});
    EXPECT_OK(rig.Prepare(plan));
    EXPECT_OK(rig.Prepare(plan));
    return rig.device().timed_problems();
  };
  EXPECT_EQ(timed(), 1);
  EXPECT_EQ(timed(), 0);
  std::ofstream(std::filesystem::directory_iterator(directory.path)->path()) << "damaged";
  EXPECT_EQ(timed(), 1);
}

TEST(Refusal, KernelThatCannotRunIsRefusedByCause) {
  Rig rig;
  const auto load = [&](const auto& change) {
    hal::KernelSource source = SourceOf("add");
    change(source.code[0]);
    return rig.device().LoadKernel(source);
  };
  using Code = hal::KernelCode;
  EXPECT_TRUE(Fails(load([](Code& c) { c.symbol = "other"; }), kInvalidArgument, "no function"));
  EXPECT_TRUE(Fails(load([](Code& c) { c.block = {1024, 2, 1}; }), kInvalidArgument, "block"));
  EXPECT_TRUE(Fails(load([](Code& c) { c.shared_bytes = 1 << 20; }), kInvalidArgument, "shared"));
  EXPECT_TRUE(Fails(load([](Code& c) { c.cluster = {17, 1, 1}; }), kInvalidArgument, "cluster"));
  EXPECT_TRUE(Fails(load([](Code& c) { c.bytes = c.bytes.first(150); }), kInvalidArgument, "PTX"));
  EXPECT_TRUE(
      Fails(load([](Code& c) { c.architecture = "sm_990"; }), kFailedPrecondition, "sm_990"));
  EXPECT_OK(rig.device().health());
}

TEST(Refusal, DispatchThatDoesNotSuitItsKernelIsRefusedByCause) {
  Rig rig;
  const auto prepare = [&](const auto& change) {
    hal::Command command = Add(Binding(0), Binding(1), 1);
    change(std::get<hal::Dispatch>(command.operation));
    return rig.Prepare(PlanOf({command}));
  };
  using hal::Dispatch;
  EXPECT_TRUE(Fails(prepare([](Dispatch& d) { d.arguments.pop_back(); }), kInvalidArgument,
                    "takes 3 arguments"));
  EXPECT_TRUE(Fails(prepare([](Dispatch& d) { d.arguments[2] = 1.0; }), kInvalidArgument,
                    "takes 4 bytes as argument 2"));
  EXPECT_TRUE(Fails(prepare([](Dispatch& d) { d.grid[1] = 65536; }), kInvalidArgument, "grid"));
}

// In a process of its own, since the fault spoils the context for good.
TEST(FaultDeathTest, FaultFailsAllIssuedWorkAndTheDevice) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto provoke = [](uint32_t streak_for_relay) {
    Rig rig({.streak_for_relay = streak_for_relay});
    const auto fault = rig.device().LoadKernel(SourceOf("fault")).value();
    const hal::Span buffer = rig.Buffer();
    hal::Executable* faulty =
        rig.Prepare(PlanOf({{"fault", hal::Dispatch{}}}), fault.get()).value();
    const hal::Ticket first = rig.Issue(0, hal::Run{faulty, {buffer, buffer}});
    rig.Issue(1, hal::Clear{buffer}, {first});
    std::cerr << rig.Finish() << '\n';
    std::_Exit(rig.device().health().ok() || rig.device().Allocate(1).ok());
  };
  EXPECT_EXIT(provoke(8), testing::ExitedWithCode(0), "the GPU is lost: a kernel failed");
  EXPECT_EXIT(provoke(0), testing::ExitedWithCode(0), "the GPU is lost: a kernel failed");
}

}  // namespace
}  // namespace shunter::cuda::rig
