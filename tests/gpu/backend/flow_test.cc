// Flows: stages that follow each other by tests on the card.

#include <cstring>
#include <random>

#include "tests/gpu/backend/rig.h"

namespace shunter::cuda::rig {
namespace {

using State = hal::Flow::State;

// A flow with a state of its own.
class ReadyFlow {
 public:
  ReadyFlow(Rig& rig, std::vector<hal::Flow::Stage> stages)
      : rig_(rig),
        memory_(rig.device().ImportHost(std::as_writable_bytes(std::span(&state, 1))).value()),
        flow_(rig.device()
                  .PrepareFlow({std::move(stages), {memory_.get(), 0, sizeof state}})
                  .value()) {}

  void Issue(uint32_t lane = 0) { rig_.Issue(lane, hal::Run{flow_.get()}); }

  // Until it leaves `stages` or passes a cap. Gives the number of issues.
  int RunThrough(uint32_t stages) {
    int issues = 0;
    for (; state.stage < stages && state.capped == 0; ++issues) {
      Issue();
      if (const absl::Status status = rig_.Finish(); !status.ok()) {
        ADD_FAILURE() << status;
        break;
      }
    }
    return issues;
  }

  alignas(4096) State state;

 private:
  Rig& rig_;
  std::unique_ptr<hal::Memory> memory_;
  std::unique_ptr<hal::Executable> flow_;
};

hal::Run AddTo(Rig& rig, const hal::Span& buffer, int32_t amount) {
  return {rig.Prepare(PlanOf({Add(Binding(0), Binding(1), amount)})).value(), {buffer, buffer}};
}

// Repeats `run` while the first word of `counter` is not 0.
hal::Flow::Stage Loop(hal::Run run, const hal::Span& counter, int64_t cap) {
  return {.run = std::move(run),
          .condition = hal::Span{counter.memory, counter.offset, 4},
          .otherwise = 1,
          .loop = 0,
          .repeats = true,
          .cap = cap};
}

TEST(Flow, ALongLoopComesBackToTheHostAndGoesOn) {
  constexpr int32_t kPasses = 20'000;
  Rig rig;
  const hal::Span counter = rig.Buffer();
  rig.Issue(0, AddTo(rig, counter, kPasses));
  ReadyFlow flow(rig, {Loop(AddTo(rig, counter, -1), counter, INT64_MAX)});
  EXPECT_GT(flow.RunThrough(1), 1);
  EXPECT_EQ(flow.state.stage, 1);
  EXPECT_EQ(flow.state.passes[0], kPasses - 1);
  flow.Issue();
  EXPECT_EQ(rig.Read(counter), All(0)) << "a flow that has ended runs nothing";
}

// The rule in hal::Flow's comment, for stages that each add to every word of one buffer. False if
// it goes on for long.
bool Simulate(std::span<const hal::Flow::Stage> stages, std::span<const int32_t> amounts,
              State& state, uint32_t& word) {
  for (int step = 0; step < 300; ++step) {
    if (state.stage >= stages.size() || state.capped != 0) return true;
    const hal::Flow::Stage& stage = stages[state.stage];
    word += amounts[state.stage];
    uint64_t value = stage.condition ? 0 : 1;
    if (stage.condition) {
      const uint64_t words = uint64_t{word} << 32 | word;
      std::memcpy(&value, reinterpret_cast<const char*>(&words) + stage.condition->offset,
                  stage.condition->size);
    }
    if (value != 0 && stage.condition && stage.loop) {
      int64_t& passes = state.passes[*stage.loop];
      passes = (stage.repeats ? passes : 0) + 1;
      state.capped = passes > stage.cap;
    }
    if (state.capped == 0) state.stage = value != 0 ? stage.next : stage.otherwise;
  }
  return false;
}

TEST(Flow, RandomFlowsKeepToTheRule) {
  Rig rig;
  const hal::Span buffer = rig.Buffer();
  constexpr std::array<int32_t, 6> kAmounts = {0, 1, -1, 64, 1 << 14, 1 << 30};
  std::vector<hal::Run> runs = {{}};
  for (const int32_t amount : std::span(kAmounts).subspan(1)) {
    runs.push_back(AddTo(rig, buffer, amount));
  }
  std::mt19937 random(1);
  const auto below = [&](uint32_t limit) -> uint32_t { return random() % limit; };
  int capped = 0;
  for (int flows = 0; flows < 200;) {
    const uint32_t count = flows == 0 ? hal::Flow::kMaxStages : 1 + below(5);
    std::vector<hal::Flow::Stage> stages(count);
    std::vector<int32_t> amounts;
    for (hal::Flow::Stage& stage : stages) {
      const uint32_t choice = below(runs.size());
      amounts.push_back(kAmounts[choice]);
      stage = {.run = runs[choice], .next = below(count + 1), .otherwise = below(count + 2)};
      if (below(4) == 0) continue;
      const uint32_t size = 1 << below(4);
      stage.condition = {buffer.memory, size * below(8 / size), size};
      if (below(3) != 0) stage.loop = below(2) * (hal::Flow::kMaxLoops - 1);
      stage.repeats = below(4) != 0;
      stage.cap = below(12);
    }
    const State first = {.stage = below(count), .passes = {below(3)}};
    State expected = first;
    uint32_t word = 0;
    if (!Simulate(stages, amounts, expected, word)) continue;
    SCOPED_TRACE(flows++);
    ReadyFlow flow(rig, stages);
    // Twice, since a graph's handles keep their values from one launch to the next.
    for (int round = 0; round < 2; ++round) {
      flow.state = first;
      rig.Issue(0, hal::Clear{buffer});
      flow.RunThrough(count);
      ASSERT_EQ(rig.Read(buffer), All(word));
      ASSERT_EQ(flow.state.stage, expected.stage);
      ASSERT_EQ(flow.state.capped, expected.capped);
      ASSERT_EQ(flow.state.passes, expected.passes);
    }
    capped += static_cast<int>(expected.capped);
  }
  EXPECT_GT(capped, 0);
}

TEST(Flow, FlowsOnSeveralLanesKeepTheirScratchApart) {
  constexpr uint32_t kLanes = 3;
  constexpr uint32_t kLength = 20;
  constexpr int64_t kCap = 9;
  Rig rig({.scratch_rest = {}});
  hal::Executable* chain = rig.Prepare(Chain(kLength)).value();
  std::vector<hal::Span> buffers;
  std::deque<ReadyFlow> flows;
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    const hal::Span buffer = buffers.emplace_back(rig.Buffer());
    flows.emplace_back(rig, std::vector{Loop({chain, {buffer, buffer}}, buffer, kCap)});
  }
  for (int round = 0; round < 100; ++round) {
    if (round == 50) rig.device().Trim();
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      flows[lane].state = {};
      rig.Issue(lane, hal::Clear{buffers[lane], static_cast<uint8_t>(lane)});
      flows[lane].Issue(lane);
    }
    ASSERT_OK(rig.Finish());
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      flows[lane].RunThrough(1);
      ASSERT_EQ(rig.Read(buffers[lane]), All(lane * 0x01010101 + (kCap + 1) * kLength));
    }
  }
}

TEST(Flow, AStageMayHaveBranchesAndLibraryCalls) {
  constexpr int64_t kSide = 64;
  constexpr uint64_t kMatrixBytes = 2 * kSide * kSide;
  const auto matrix = [&](Space space, uint64_t index) {
    const hal::Range range = {space, 0, index * kMatrixBytes, kMatrixBytes};
    return hal::View{range, DataType::kF16, {1, kSide, kSide}, {kSide * kSide, kSide, 1}};
  };
  // Two chains of products of the matrix in binding 0, then their product, added to binding 1.
  const hal::View x = matrix(Space::kBinding, 0);
  std::vector<hal::Command> commands;
  for (uint32_t step = 0; step < 8; ++step) {
    const bool first = step % 4 == 0;
    commands.push_back({"link",
                        hal::Gemm{first ? x : matrix(Space::kScratch, step - 1),
                                  x,
                                  matrix(Space::kScratch, step),
                                  {},
                                  {},
                                  1.0 / kSide},
                        first ? std::vector<uint32_t>() : std::vector{step - 1}});
  }
  hal::View sum = x;
  sum.range.index = 1;
  const hal::View next = matrix(Space::kScratch, 8);
  commands.push_back(
      {"join",
       hal::Gemm{
           matrix(Space::kScratch, 3), matrix(Space::kScratch, 7), next, {}, sum, 1.0 / kSide},
       {3, 7}});
  commands.push_back({"keep", hal::Copy{next.range, sum.range}, {8}});
  Rig rig;
  ASSERT_OK_AND_ASSIGN(
      hal::Executable * body,
      rig.Prepare(
          {"m/e", {{kMatrixBytes, 16}, {kMatrixBytes, 16, true}}, 9 * kMatrixBytes, commands}));
  const hal::Span in = rig.Buffer(kMatrixBytes);
  const std::array outs = {rig.Buffer(kMatrixBytes), rig.Buffer(kMatrixBytes)};
  rig.Issue(0, hal::Clear{in, 0x3c});
  for (int pass = 0; pass < 6; ++pass) rig.Issue(0, hal::Run{body, {in, outs[0]}});
  ReadyFlow flow(rig, {Loop({body, {in, outs[1]}}, in, 5)});
  flow.RunThrough(1);
  const std::vector<uint32_t> expected = rig.Read({outs[0].memory, 0, kBytes});
  EXPECT_NE(expected, All(0));
  EXPECT_EQ(rig.Read({outs[1].memory, 0, kBytes}), expected);
}

}  // namespace
}  // namespace shunter::cuda::rig
