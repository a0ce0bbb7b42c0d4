#include "absl/strings/str_replace.h"
#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

using Edits = std::vector<std::pair<std::string, std::string>>;

// EveryCall with some text replaced.
absl::StatusOr<hal::Plan> PlanEdited(const Edits& edits, int64_t rows = 4) {
  std::string text = EveryCall();
  for (const auto& edit : edits) EXPECT_EQ(absl::StrReplaceAll({edit}, &text), 1) << edit.first;
  ASSIGN_OR_RETURN(const auto module, Build(text));
  return PlanAt(*module, {rows});
}

std::vector<std::string> LabelsOf(const hal::Plan& plan) {
  std::vector<std::string> labels;
  labels.reserve(plan.commands.size());
  for (const hal::Command& command : plan.commands) labels.push_back(command.label);
  return labels;
}

const hal::Range& BufferOf(const hal::Plan& plan, size_t command, size_t argument) {
  const auto& dispatch = std::get<hal::Dispatch>(plan.commands.at(command).operation);
  return std::get<hal::BufferArgument>(dispatch.arguments.at(argument)).range;
}

std::string CallOfByte(int function, const std::string& splices = "") {
  return absl::StrCat("commands { call { function: 'f", function,
                      "' outputs { buffer: 'y' type: U8 } ", splices, "} }");
}

// Function 0 has `innermost`, each later one calls the last `calls` times, and the entry point
// calls the last of all.
absl::StatusOr<hal::Plan> PlanTower(int height, int calls, const std::string& innermost,
                                    const std::string& splices = "") {
  const auto entry = [](const std::string& name, const std::string& commands) {
    return absl::StrCat(" { name: '", name, "' outputs { name: 'y' type: U8 }",
                        " programs { targets: 'cuda' ", commands, " } } ");
  };
  std::string text = "name: 'm' functions" + entry("f0", innermost);
  for (int level = 1; level < height; ++level) {
    std::string commands;
    for (int i = 0; i < calls; ++i) commands += CallOfByte(level - 1);
    text += "functions" + entry(absl::StrCat("f", level), commands);
  }
  text += "entry_points" + entry("forward", CallOfByte(height - 1, splices));
  ASSIGN_OR_RETURN(const auto module, Build(text));
  return PlanAt(*module, {});
}

constexpr char kFillByte[] = "commands { fill { to { buffer: 'y' } } }";

TEST(Call, BecomesTheFunctionsCommandsWithTheSpliceAtItsHook) {
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanEdited({}));
  EXPECT_THAT(LabelsOf(plan), testing::ElementsAre("f: command 0 (k)", "splice h: own",
                                                   "f: command 2 (k)", "command 2 (copy)"));
  EXPECT_EQ(BufferOf(plan, 0, 0).space, hal::Range::Space::kBinding);
  // The splice has the function's scratch, which is not the caller's of the same name.
  EXPECT_EQ(BufferOf(plan, 1, 0).offset, BufferOf(plan, 0, 1).offset);
  EXPECT_NE(BufferOf(plan, 2, 0).offset, BufferOf(plan, 2, 2).offset);
  EXPECT_EQ(std::get<int32_t>(std::get<hal::Dispatch>(plan.commands[1].operation).arguments[1]),
            36);
  EXPECT_THAT(plan.commands[2].after, testing::ElementsAre(1));
}

TEST(Call, KeepsTheFunctionWithinThePartOfABufferThatItIsGiven) {
  const std::pair<std::string, std::string> in = {
      R"(inputs { buffer: "x" type: F32 shape: ["n")",
      R"(inputs { buffer: "x" offset: "64" type: F32 shape: ["1")"};
  const std::pair<std::string, std::string> out = {R"(buffer: "s" type: F32 shape: ["n")",
                                                   R"(buffer: "s" type: F32 shape: ["1")"};
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan,
                       PlanEdited({in, out, {R"("a" })", R"("a" offset: "8" })"}}));
  EXPECT_EQ(BufferOf(plan, 0, 0).offset, 72);
  EXPECT_EQ(BufferOf(plan, 0, 0).size, 24);
  EXPECT_TRUE(Refused(PlanEdited({in, out, {R"("a" })", R"("a" size: "33" })"}}), "\"a\" has 32"));
}

TEST(Call, ChecksShapesAlignmentAndOverlapAtEachShape) {
  EXPECT_TRUE(Refused(PlanEdited({}, 101), "command 0 (f): m/f: input \"a\" is f32[101,8]"));
  const std::vector<std::tuple<std::string, std::string, std::string>> cases = {
      {R"(buffer: "s" type: F32 shape: ["n")", R"(buffer: "s" type: F32 shape: ["2")",
       "\"b\" is f32[2,8], expected f32[4,8]"},
      {R"(inputs { buffer: "x")", R"(inputs { buffer: "s")", "output 0 overlaps input 0"},
      {R"(inputs { buffer: "x")", R"(inputs { buffer: "w" offset: "4")", "alignment of 16"},
      {R"(name: "a")", R"(name: "a" alignment: 32)", "a buffer whose alignment is 16"},
      {R"(name: "v")", R"(name: "v" shape: "n")", "but the splice has write f32[n,count]"},
      {R"(scratch { name: "s" size: "rows)",
       R"(requirements { holds: "rows < 4" message: "too many" } scratch { name: "s" size: "rows)",
       "command 0 (f): too many"},
  };
  for (const auto& [before, after, text] : cases)
    EXPECT_TRUE(Refused(PlanEdited({{before, after}}), text));
  EXPECT_TRUE(Refused(PlanEdited({{R"(dimensions: "count")", ""},
                                  {R"(shape: "count")", "shape: '5'"},
                                  {"count / 8", "1"},
                                  {"count + n", "1"}}),
                      "splice \"h\": \"v\" is f32[32], expected f32[5]"));
}

TEST(Call, IsVerifiedAgainstItsFunction) {
  const std::string own = R"(commands { label: "own")", hook = R"(commands { hook {)";
  const std::string read = R"(commands { read { name: "r" from { buffer: "s" type: I32 } } } )";
  const std::vector<std::tuple<std::string, std::string, std::string>> cases = {
      {R"(function: "f")", R"(function: "forward")", "no earlier function is named \"forward\""},
      {R"(name: "f")", R"(name: "forward")", "the name is used twice"},
      {hook, "commands { call { function: 'f' } } " + hook, "no earlier function is named \"f\""},
      {hook, read + hook, "cannot be called from a program"},
      {own, read + own, "a splice cannot have a read"},
      {R"(inputs { buffer: "x" type: F32)", R"(inputs { buffer: "x" type: I32)", "is i32[n,8]"},
      {R"(inputs { buffer: "x")", R"(inputs { strides: ["8", "1"] buffer: "x")", "must be dense"},
      {R"(inputs { buffer: "x")", R"(outputs { buffer: "y")", "input count is 0, expected 1"},
      {R"(outputs { buffer: "s")", R"(outputs { buffer: "w")", "only outputs and scratch"},
      {"\"cuda\" \n", "['cuda', 'cpu']\n", "function \"f\" has no program for cpu"},
      {R"(hook: "h")", R"(hook: "g")", "has no hook \"g\"; it has h"},
      {"splices {", "splices { hook: 'h' write { name: 'u' type: F32 shape: '1' } } splices {",
       "two splices"},
      {R"(name: "v" type: F32)", R"(name: "v" type: F16)", "but the splice has write f16[count]"},
      {R"(write { name: "v")", R"(read { name: "v")", "but the splice has read f32[count]"},
      {R"(name: "v")", R"(name: "s")", "already that of a scratch buffer"},
      {R"(dimensions: "count")", R"(dimensions: ["count", "more"])", "does not stand alone"},
      {R"(dimensions: "count")", R"(dimensions: ["count", "n"])", "the name is used twice"},
      {R"(from { buffer: "s" })", R"(from { buffer: "v" })", "is named \"v\""},
      {hook, "commands { hook { name: 'h' } } " + hook, "has no tensors in one place"},
      {R"(outputs { name: "b")",
       "programs { targets: 'cpu' commands { fill { to { buffer: 'b' } } } } outputs { name: 'b'",
       "every program needs the same hooks"},
      {R"(i32: "count + n")", R"(i32: "1" tile: "4")", "only for `read` and `write`"},
      {R"(name: "m")", R"(name: "m" imports { name: "i" })", "only a text manifest"},
  };
  for (const auto& [before, after, text] : cases)
    EXPECT_TRUE(Refused(PlanEdited({{before, after}}), text));
}

TEST(Hook, DoesNothingIfEmptyAndSoWritesNoOutput) {
  const std::string hook = "commands { hook { name: 'h' write { buffer: 'y' type: U8 } } }";
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanTower(1, 1, hook + kFillByte));
  EXPECT_EQ(plan.commands.size(), 1);
  EXPECT_TRUE(Refused(PlanTower(1, 1, hook), "no command writes output"));
}

TEST(Hook, IsFilledFromAnyCallerAtEachPlaceThatItIsReached) {
  const std::string hook = "commands { hook { name: 'h' } }";
  // The splice's own hook of that name is for a caller further out, and does not recurse.
  const std::string splice = "splices { hook: 'h' " + hook + kFillByte + "}";
  ASSERT_OK_AND_ASSIGN(const hal::Plan plan, PlanTower(3, 2, hook + kFillByte, splice));
  EXPECT_EQ(std::ranges::count(LabelsOf(plan), "splice h: command 1 (fill)"), 4);
  EXPECT_EQ(plan.commands.size(), 8);
}

TEST(Hook, MustBeAlignedEvenIfEmpty) {
  EXPECT_TRUE(
      Refused(PlanTower(1, 1,
                        std::string("scratch { name: 's' size: '8' } commands { hook { "
                                    "name: 'h' read { buffer: 's' offset: '4' type: U8 } } }") +
                            kFillByte),
              "tensor 0 needs an alignment of 16"));
}

TEST(Hook, IsLimitedInHowOftenCallsReachIt) {
  std::string hooks = kFillByte;
  std::string tensors;
  for (int i = 0; i < 255; ++i) tensors += "read { buffer: 'y' type: U8 }";
  for (int i = 0; i < 16; ++i) {
    absl::StrAppend(&hooks, "commands { hook { name: 'h", i, "' ", tensors, "} }");
  }
  EXPECT_TRUE(Refused(PlanTower(2, 1024, hooks), "over 4194304 hooks and tensors"));
}

TEST(Splice, HasNoDimensionThatCouldPassForALaterVariable) {
  EXPECT_TRUE(Refused(Build(R"(name: "m"
    functions { name: "f" outputs { name: "y" type: U8 shape: "4" } programs { targets: "cuda"
      commands { fill { to { buffer: "y" } } }
      commands { hook { name: "h" read { buffer: "y" type: U8 shape: "4" } } } } }
    entry_points { name: "forward" outputs { name: "y" type: U8 shape: "4" } programs {
      targets: "cuda" scratch { name: "s" size: "16 + k" }
      commands { call { function: "f" outputs { buffer: "y" type: U8 shape: "4" }
        splices { hook: "h" dimensions: "k" read { name: "v" type: U8 shape: "k" }
                  commands { fill { to { buffer: "s" } } } } } }
      commands { read { name: "k" from { buffer: "y" type: U8 } } } } })"),
                      "the size of its scratch"));
}

TEST(Call, IsLimitedInDepthAndInWhatItExpandsTo) {
  EXPECT_OK(PlanTower(32, 1, kFillByte));
  EXPECT_TRUE(Refused(PlanTower(33, 1, kFillByte), "nested past the limit of 32"));
  EXPECT_TRUE(Refused(PlanTower(30, 4, kFillByte), "limit of 65536 commands"));
  const std::string wordy =
      "commands { fill { to { buffer: 'y' size: '1" + std::string(4000, ' ') + "' } } }";
  EXPECT_TRUE(Refused(PlanTower(5, 10, wordy), "limit of 32"));
}

}  // namespace
}  // namespace shunter::module
