#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

std::string TiledArgument(const char* access, const char* buffer, const char* tile = "32",
                          const char* offset = "") {
  return absl::StrCat("arguments { ", access, " { buffer: '", buffer, "' offset: '", offset,
                      "' } tile: '", tile, "' }");
}

std::string TiledStage(const std::string& arguments, const char* grid = "n") {
  return absl::StrCat("commands { dispatch { kernel: 'k' grid: '", grid, "' ", arguments, " } }");
}

std::string TiledMove(const char* from, const char* to) {
  return TiledStage(TiledArgument("read", from) + TiledArgument("write", to));
}

// Each buffer has 32,000 bytes.
hal::Plan PlanChained(const std::string& commands) {
  const auto module = Build(WithProgram(
      "scratch { name: 's' size: '32 * n' } scratch { name: 't' size: '32 * n' }" + commands));
  EXPECT_OK(module);
  return PlanAt(*module.value(), {1000}, {"cuda", true}).value();
}

std::vector<uint32_t> ChainLengths(const hal::Plan& plan) {
  std::vector<uint32_t> lengths;
  lengths.reserve(plan.chains.size());
  for (const hal::TileChain& chain : plan.chains) lengths.push_back(chain.end - chain.begin);
  return lengths;
}

TEST(TileChain, KeepsOnlyATileOfEachIntermediate) {
  const hal::Plan plan =
      PlanChained(TiledMove("x", "s") + TiledMove("s", "t") + TiledMove("t", "y"));
  EXPECT_THAT(ChainLengths(plan), testing::ElementsAre(3));
  EXPECT_EQ(plan.scratch_size, 0);
  EXPECT_EQ(plan.chains[0].tile_scratch_size, 1024);
}

TEST(TileChain, RunsThroughCallsAndSplicesOnlyWhereTheDeviceChains) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(EveryCall()));
  EXPECT_THAT(ChainLengths(PlanAt(*module, {4}, {"cuda", true}).value()), testing::ElementsAre(3));
  EXPECT_THAT(ChainLengths(PlanAt(*module, {4}).value()), testing::IsEmpty());
}

TEST(TileChain, EndsWhereAWorkgroupWouldNeedAnothers) {
  const std::string to_y = TiledArgument("write", "y");
  for (const std::string& second : {
           TiledStage(TiledArgument("read", "s", "") + to_y),
           TiledStage(TiledArgument("read", "s", "64") + to_y),
           TiledStage(TiledArgument("read", "s", "32", "32") + to_y),
           TiledStage(TiledArgument("read", "s") + to_y, "n / 2"),
       }) {
    const hal::Plan plan = PlanChained(TiledMove("x", "s") + second);
    EXPECT_THAT(ChainLengths(plan), testing::ElementsAre(1, 1)) << second;
    EXPECT_GE(plan.scratch_size, 32000);
  }
  // The second would write what a later workgroup of the first has yet to read.
  const std::string reads_all =
      TiledStage(TiledArgument("read", "y", "") + TiledArgument("write", "s"));
  EXPECT_THAT(ChainLengths(PlanChained(reads_all + TiledMove("s", "y"))),
              testing::ElementsAre(1, 1));
}

TEST(TileChain, GivesWholeBuffersThatItUsesMemoryOfTheirOwn) {
  // Run in order, `t` could take the place of `s`.
  const hal::Plan plan = PlanChained(
      "commands { fill { to { buffer: 's' } } }" +
      TiledStage(TiledArgument("read", "s", "") + TiledArgument("write", "y")) +
      TiledMove("y", "t") + "commands { copy { from { buffer: 't' } to { buffer: 'y' } } }");
  EXPECT_THAT(ChainLengths(plan), testing::ElementsAre(2));
  EXPECT_GE(plan.scratch_size, 64000);
}

TEST(TileChain, IsCutAtTheLimitOfBuffers) {
  std::string commands;
  for (int i = 0; i < 130; ++i) commands += TiledMove("x", "y");
  EXPECT_THAT(ChainLengths(PlanChained(commands)), testing::ElementsAre(128, 2));
}

}  // namespace
}  // namespace shunter::module
