#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Plans one operation, followed by a fill of the output, with 64 KiB of scratch named "s".
absl::StatusOr<hal::Plan> PlanOne(const std::string& operation, int64_t n = 4) {
  ASSIGN_OR_RETURN(const auto module,
                   Build(WithProgram("scratch { name: 's' size: '65536' } commands {" + operation +
                                     "} commands { fill { to { buffer: 'y' } } }")));
  return PlanAt(*module, {n});
}

std::string View(const std::string& role, const std::string& buffer, const Shape& shape,
                 const Shape& strides = {}, int64_t offset = 0) {
  return absl::StrCat(role, " { buffer: '", buffer, "' type: F32 offset: '", offset, "' shape: ['",
                      absl::StrJoin(shape, "','"), "']",
                      strides.empty() ? "" : " strides: ['" + absl::StrJoin(strides, "','") + "']",
                      "} ");
}

absl::StatusOr<hal::Plan> PlanGemm(const std::string& a, const std::string& rest) {
  return PlanOne("gemm {" + a + View("b", "w", {8, 2}) + rest + "}");
}

TEST(Planner, EvaluatesEveryKindOfCommand) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(EveryCommand()));
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanAt(*module, {9}));
  ASSERT_EQ(plan.commands.size(), 6);
  EXPECT_EQ(plan.scratch_size, 1024);
  EXPECT_FALSE(plan.bindings[0].written);
  EXPECT_TRUE(plan.bindings[1].written);
  EXPECT_EQ(plan.commands[1].label, "command 1 (copy)");
  EXPECT_THAT(plan.commands[1].after, IsEmpty());
  EXPECT_THAT(plan.commands[2].after, ElementsAre(0, 1));
  EXPECT_THAT(plan.commands[5].after, ElementsAre(4));

  const auto& dispatch = std::get<hal::Dispatch>(plan.commands[2].operation);
  EXPECT_THAT(dispatch.grid, ElementsAre(3, 1, 1));
  EXPECT_EQ(std::get<int32_t>(dispatch.arguments[2]), 9);
  const auto& gemm = std::get<hal::Gemm>(plan.commands[3].operation);
  EXPECT_THAT(gemm.a.shape, ElementsAre(1, 9, 8));
  EXPECT_THAT(gemm.b.strides, ElementsAre(0, 1, 8));
  EXPECT_EQ(gemm.bias->range.offset, 256);
  EXPECT_EQ(gemm.alpha, 1);
  EXPECT_EQ(gemm.activation, hal::Activation::kRelu);
  const auto& convolution = std::get<hal::Convolution>(plan.commands[4].operation);
  EXPECT_THAT(convolution.stride, ElementsAre(1, 1));
  EXPECT_EQ(convolution.groups, 1);
  EXPECT_EQ(std::get<hal::Attention>(plan.commands[5].operation).scale, 0.5);
}

TEST(Planner, LeavesOutWhatIsEmpty) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(EveryCommand()));
  EXPECT_THAT(PlanAt(*module, {0}).value().commands, IsEmpty());
  for (const std::string& operation :
       {std::string("dispatch { kernel: 'k' grid: ['2', 'n - 4'] arguments { i32: '1 / 0' } }"),
        std::string("fill { to { buffer: 'y' offset: '999' size: '0' } }"),
        "gemm {" + View("a", "x", {0, 8}) + View("b", "w", {8, 2}) + View("out", "s", {0, 2}) +
            "}"}) {
    ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanOne(operation));
    EXPECT_EQ(plan.commands.size(), 1) << operation;
    EXPECT_EQ(plan.scratch_size, 0);
  }
  EXPECT_EQ(PlanOne("gemm {" + View("a", "x", {4, 0}) + View("b", "w", {0, 2}) +
                    View("out", "s", {4, 2}) + "}")
                .value()
                .commands.size(),
            2);
}

TEST(Planner, TakesTheFirstProgramThatApplies) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(WithProgram(R"(
      when: "n % 2 == 0" commands { label: "even" fill { to { buffer: "y" } } } }
      programs { targets: ["cpu", "cuda"] commands { label: "any" fill { to { buffer: "y" } } })")));
  EXPECT_EQ(PlanAt(*module, {2}).value().commands[0].label, "even");
  EXPECT_EQ(PlanAt(*module, {3}).value().commands[0].label, "any");
  EXPECT_EQ(PlanAt(*module, {2}, {"cpu"}).value().commands[0].label, "any");
}

TEST(Planner, RefusesACallThatBreaksARequirementOfItsProgram) {
  ASSERT_OK_AND_ASSIGN(const auto module, Build(WithProgram(R"(
      when: "n > 1" commands { fill { to { buffer: "y" } } }
      requirements { holds: "-n" message: "any number but 0 holds" }
      requirements { holds: "n % 2 == 0" message: "n must be even" } }
      programs { targets: "cuda" commands { fill { to { buffer: "y" } } })")));
  EXPECT_OK(PlanAt(*module, {1}));
  EXPECT_OK(PlanAt(*module, {2}));
  EXPECT_TRUE(Refused(PlanAt(*module, {3}), "m/forward at n=3: n must be even"));
}

TEST(Planner, RefusesNumbersOutOfRange) {
  EXPECT_EQ(PlanOne("label: 'tail' fill { to { buffer: 'y' offset: '1' size: 'n * 32' } }")
                .status()
                .message(),
            "m/forward at n=4: tail: 128 bytes at offset 1 are out of range: \"y\" has 128");
  const std::pair<const char*, const char*> cases[] = {
      {"fill { to { buffer: 'y' offset: '129' } }", "offset 129 is out of range"},
      {"fill { to { buffer: 'y' offset: '-n' } }", "offset \"-n\" is -4"},
      {"fill { to { buffer: 'y' size: '9223372036854775807' } }", "expected 0 to"},
      {"copy { from { buffer: 'w' } to { buffer: 'y' } }", "4096 bytes of \"w\" to 128"},
      {"copy { from { buffer: 's' size: '8' } to { buffer: 's' offset: '7' size: '8' } }",
       "overlap"},
      {"dispatch { kernel: 'k' arguments { i32: 'n * 536870912' } }", "is 2147483648"},
      {"dispatch { kernel: 'k' grid: 'n * 536870912' }", "expected 0 to 2147483647"},
      {"dispatch { kernel: 'k' grid: ['2147483647', '2147483647', '9'] }", "over the limit"}};
  for (const auto& [operation, error] : cases)
    EXPECT_TRUE(Refused(PlanOne(operation), error)) << operation;
}

TEST(Planner, ChecksGemmViews) {
  const std::string a = View("a", "x", {4, 8});
  const std::string out = View("out", "s", {4, 2});
  EXPECT_OK(PlanGemm(a, out));
  EXPECT_TRUE(Refused(PlanGemm(View("a", "x", {4, 7}), out), "b has shape [8,2], expected [7,2]"));
  EXPECT_TRUE(Refused(PlanGemm(View("a", "x", {4, 8}, {9, 1}), out), "a: 140 bytes at offset 0"));
  EXPECT_TRUE(
      Refused(PlanGemm(View("a", "w", {4, 8}, {}, 2), out), "not a multiple of the element size"));
  EXPECT_TRUE(
      Refused(PlanGemm(View("a", "w", {4, 8}, {16, 2}), out), "one of the last two must be 1"));
  EXPECT_TRUE(
      Refused(PlanGemm(View("a", "w", {1 << 30, 8}, {int64_t{1} << 40, 1}), out), "overflow"));
  EXPECT_TRUE(Refused(PlanGemm(a, View("out", "s", {4, 2}, {1, 4})), "the last must be 1"));
  EXPECT_TRUE(
      Refused(PlanGemm(a, out + View("bias", "w", {3})), "bias has shape [3], expected [2]"));
}

TEST(Planner, OutMayNotOverlapItselfOrAnOperand) {
  const std::string a = View("a", "x", {4, 8});
  const std::string out = View("out", "s", {4, 2});
  EXPECT_TRUE(Refused(PlanGemm(a, View("out", "s", {4, 2}, {1, 1})), "out overlaps itself"));
  EXPECT_TRUE(Refused(PlanGemm(View("a", "s", {4, 8}, {}, 28), out), "out overlaps a"));
  EXPECT_OK(PlanGemm(View("a", "s", {4, 8}, {}, 32), out));
  EXPECT_OK(PlanGemm(a, out + View("addend", "s", {4, 2})));
  EXPECT_TRUE(
      Refused(PlanGemm(a, out + View("addend", "s", {4, 2}, {}, 4)), "out overlaps addend"));
  // Column blocks of one matrix.
  const std::string left = View("a", "s", {4, 8}, {10, 1});
  EXPECT_OK(PlanGemm(left, View("out", "s", {4, 2}, {10, 1}, 32)));
  EXPECT_TRUE(Refused(PlanGemm(left, View("out", "s", {4, 2}, {10, 1}, 28)), "out overlaps a"));
  EXPECT_TRUE(Refused(PlanGemm(left, View("out", "s", {4, 2}, {10, 1}, 36)), "out overlaps a"));
}

TEST(Planner, ChecksConvolutionShapes) {
  const auto plan = [](const Shape& filter, const Shape& out, const std::string& settings) {
    return PlanOne("convolution {" + View("input", "w", {1, 4, 9, 8}) +
                   View("filter", "w", filter) + View("out", "s", out) + settings + "}");
  };
  EXPECT_OK(plan({6, 2, 3, 3}, {1, 6, 4, 6},
                 "groups: 2 stride: [2, 1] padding: [1, 0] dilation: [2, 1]"));
  EXPECT_TRUE(Refused(plan({6, 4, 3, 3}, {1, 6, 7, 7}, ""), "expected [1,6,7,6]"));
  EXPECT_TRUE(Refused(plan({6, 2, 3, 3}, {1, 6, 7, 6}, ""), "expected [6,4,3,3]"));
  EXPECT_TRUE(Refused(plan({6, 1, 3, 3}, {1, 6, 7, 6}, "groups: 4"), "4 groups do not divide"));
  EXPECT_TRUE(Refused(plan({1, 4, 10, 3}, {1, 1, 1, 6}, ""), "larger than input"));
  EXPECT_TRUE(Refused(plan({1, 4, 0, 3}, {1, 1, 10, 6}, ""), "filter has the empty shape"));
  EXPECT_TRUE(
      Refused(plan({1, 4, 3, 3}, {1, 1, 7, 6}, View("addend", "w", {1, 1, 7, 6}, {0, 0, 1, 7})),
              "expected those of out"));
}

TEST(Planner, ChecksAttentionShapes) {
  const auto plan = [](const Shape& key, const std::string& bias) {
    return PlanOne("attention {" + View("query", "w", {2, 4, 3, 8}) + View("key", "w", key) +
                   View("value", "w", {2, 2, 5, 6}) + View("out", "s", {2, 4, 3, 6}) + bias + "}");
  };
  EXPECT_OK(plan({2, 2, 5, 8}, View("bias", "w", {2, 1, 1, 5})));
  EXPECT_TRUE(Refused(plan({2, 3, 5, 8}, ""), "key has 3 heads"));
  EXPECT_TRUE(Refused(plan({2, 2, 4, 8}, ""), "value has shape"));
  EXPECT_TRUE(Refused(plan({2, 0, 5, 8}, ""), "key has the empty shape"));
  EXPECT_TRUE(Refused(plan({2, 2, 5, 8}, View("bias", "w", {2, 2, 1, 5})), "expected [2,4,1,5]"));
}

TEST(ListNeeds, GivesWhatTheTargetUsesAndRefusesWhatItLacks) {
  ASSERT_OK_AND_ASSIGN(const auto module,
                       Build("weights { name: 'idle' data { file: 'w.bin' } }" + EveryCommand()));
  hal::DeviceInfo device = {.target = "cuda",
                            .capabilities = {.convolution = true, .attention = true}};
  ASSERT_OK_AND_ASSIGN(const Needs needs, ListNeeds(*module, device));
  EXPECT_FALSE(needs.weights.at(0));
  EXPECT_EQ(needs.weights.at(1)->size(), 4096);
  EXPECT_EQ(needs.kernels.at(0)->code.at(0).symbol, "k");
  EXPECT_THAT(needs.kernels.at(0)->code.at(0).block, ElementsAre(32, 1, 1));

  constexpr auto kCode = absl::StatusCode::kFailedPrecondition;
  device.capabilities.attention = false;
  EXPECT_TRUE(test::Fails(ListNeeds(*module, device), kCode, "cannot run attention"));
  EXPECT_TRUE(test::Fails(ListNeeds(*module, {.target = "cpu"}), kCode, "made for cuda"));
}

}  // namespace
}  // namespace shunter::module
