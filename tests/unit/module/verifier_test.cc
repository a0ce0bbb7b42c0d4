#include "server/module/verifier.h"

#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

// One edit to a good manifest, and part of the error that it must cause.
struct Fault {
  std::string before;
  std::string after;
  std::string error;
};

void ExpectRefused(const std::vector<Fault>& faults, const std::string& good = EveryCommand()) {
  for (const auto& [before, after, error] : faults) {
    std::string text = good;
    const size_t at = text.find(before);
    ASSERT_NE(at, std::string::npos) << before;
    EXPECT_TRUE(
        Refused(VerifyManifest(ParseManifest(text.replace(at, before.size(), after))), error))
        << after;
  }
}

TEST(Verifier, AcceptsEveryKindOfCommand) { EXPECT_OK(Build(EveryCommand())); }

TEST(Verifier, NamesAreSafeAndUnique) {
  ExpectRefused({
      {"name: \"m\"", "", "module: name is missing"},
      {"\"m\"", "'../m'", "may hold only ASCII letters"},
      {"\"m\"", "'" + std::string(129, 'm') + "'", "129 characters; the limit is 128"},
      {"\"forward\"", "'-rf'", "may not start with"},
      {"name: \"y\"", "name: 'a/b'", "output \"a/b\": name"},
      {"name: \"y\"", "name: 'x'", "already that of an input"},
      {"name: \"s\"", "name: 'w'", "scratch \"w\": the name is already that of a weight"},
      {"name: \"n\"", "name: '2n'", "no digit first"},
      {"\"mix\"", "'a\\nb'", "\"a\\nb\"; it may hold only printable"},
      {"dimensions {", "dimensions { name: 'n' max: 1 } dimensions {", "used twice"},
      {"entry_points {", "kernels { name: 'k' } entry_points {",
       "kernel \"k\": the name is used twice"},
  });
}

TEST(Verifier, SignaturesAreComplete) {
  ExpectRefused({
      {"min: 0", "min: -1", "min is -1"},
      {"max: 1000000000", "", "max is 0"},
      {"\"x\" type: F32", "'x'", "input \"x\": type is missing"},
      {"\"x\" type: F32", "'x' type: F32 alignment: 2", "power of two from 4 to 256"},
      {"\"x\" type: F32", "'x' type: F32 alignment: 48", "alignment is 48"},
      {"\"x\" type: F32", "'x' type: U8 alignment: 1",
       "\"x\" has an alignment of 1, and f32 needs 4"},
      {"[\"n\", \"8\"]", "['n * 1']", "no call could set it"},
      {"[\"n\", \"8\"]", "['n','1','1','1','1','1','1','1','1']", "rank is 9; the limit is 8"},
      {"programs {", "outputs { name: 'z' type: BOOL } programs {",
       "no command writes output \"z\""},
  });
}

TEST(Verifier, ProgramsCoverTheirTargets) {
  ExpectRefused({
      {"targets: \"cuda\"", "", "targets is missing"},
      {"\"cuda\"", "'gpu'", "target \"gpu\" is unknown"},
      {"\"cuda\"", "['cuda', 'cuda']", "listed twice"},
      {"\"cuda\"", "['cuda', 'cpu']", "kernel \"k\" has no code for cpu"},
      {"\"cuda\"", "'cuda' when: 'n > 1'", "the last program for cuda has a `when`"},
      {"programs {",
       "programs { targets: 'cuda' commands { fill { to { buffer: 'y' } } } } programs {",
       "would never run"},
      {"\"sm_80\"", "'hopper'", "expected a name such as sm_90"},
      {"format: PTX", "", "format is missing"},
      {"block: 32", "block: [64, 32]", "product must be from 1 to 1024"},
      {"PTX architecture: \"sm_80\"", "ELF architecture: 'x86-64'", "for CUDA code only"},
  });
}

TEST(Verifier, RequirementsHaveAConditionAndAMessage) {
  ExpectRefused({
      {"programs {", "programs { requirements { holds: 'n > 1' }", "message is missing"},
      {"programs {", "programs { requirements { message: 'why' }", "holds"},
      {"programs {", "programs { requirements { holds: 'm > 1' message: 'why' }", "\"m\""},
      {"programs {", "programs { requirements { holds: '1' message: 'a\\nb' }", "printable"},
  });
}

TEST(Verifier, CommandsNameWhatExistsAndWriteWhatTheyMay) {
  ExpectRefused({
      {"kernel: \"k\"", "kernel: 'j'", "command \"mix\": no kernel is named \"j\""},
      {"read { buffer: \"t\"", "read { buffer: 'u'",
       "argument 0: no input, output, weight or scratch"},
      {"write { buffer: \"s\"", "write { buffer: 'x'",
       "\"x\" is an input; only outputs and scratch"},
      {"to { buffer: \"s\"", "to { buffer: 'w'", "\"w\" is a weight"},
      {"i32: \"n\"", "", "argument 2 has no value"},
      {"i32: \"n\"", "i32: 'm'", "\"m\" is not a dimension"},
      {"grid: [", "grid: ['1', '1', '1', ", "grid has 4 axes"},
      {"byte: 1", "byte: 256", "the limit is 255"},
      {"commands {", "commands {} commands {", "command 0: it has no operation"},
      {"a { buffer: \"s\" type: F32", "a { buffer: 's' type: F16",
       "a has type f16, expected that of out"},
      {"out { buffer: \"t\" type: F32", "out { buffer: 't' type: I32", "out has type i32"},
      {"shape: [\"8\"]", "shape: ['1', '8']", "bias has rank 2, expected 1"},
      {"strides: [\"1\", \"8\"]", "strides: '1'", "1 strides for 2 axes"},
      {"activation: RELU", "alpha: nan", "expected a finite number"},
      {"padding: [1, 1]", "padding: 1", "padding has 1 values for 2 spatial axes"},
      {"padding: [1, 1]", "stride: [0, 1]", "stride is 0"},
  });
}

TEST(Verifier, HostStepsTakeOneIntegerAndKeepToTheirScopes) {
  const std::string inner = "body { read { name: 'v' from { buffer: 'x' type: I8 } } } body {";
  ExpectRefused(
      {
          {"type: I32", "type: F32", "fits in an i64, not f32"},
          {"type: I32", "type: U64", "not u64"},
          {"type: BOOL", "type: BOOL shape: '1'", "has no shape"},
          {"buffer: \"x\" type: I32", "buffer: 'w' type: I32", "\"w\" is a weight"},
          {"name: \"unused\"", "name: 'n'", "variable \"n\": the name is used twice"},
          {"cap: \"n + 1\"", "", "cap is missing"},
          {"size: \"4\" } to", "size: 'count' } to", "\"count\" is not a dimension or a variable"},
          {"to { buffer: \"brief\"", "to { buffer: 'sized'", "the size of its scratch"},
          {"to { buffer: \"y\"", "to { buffer: 'own'", "then: command 0: to: no input"},
          {"size: \"16\"", "size: 'v'", "scratch \"own\": size"},
          {"cap: \"n + 1\"", "cap: 'v' " + inner + " fill { to { buffer: 'y' } } }", "cap: "},
      },
      EveryHostStep());
}

constexpr char kEveryEffect[] = R"(
    name: "m"
    kernels { name: "k" code { format: PTX architecture: "sm_80" data { file: "k.ptx" } block: 1 } }
    entry_points {
      name: "forward"
      inputs { name: "x" type: I32 shape: "2" }
      outputs { name: "y" type: F32 shape: "8" length: "rows" }
      outputs { name: "rows" type: I64 }
      outputs { name: "memory" type: F32 shape: "4" state: true }
      programs {
        targets: "cuda"
        commands {
          dispatch {
            kernel: "k" grid: ["4", "4"] counts { buffer: "x" type: I32 shape: "2" }
            arguments { write { buffer: "y" } }
          }
        }
        commands { host_call { callback: "count" write { buffer: "rows" type: I64 } } }
        commands { write_file { file: "log" position: "8" range { buffer: "y" } } }
      }
    })";

TEST(Verifier, StatesAndLengthsAreChecked) {
  EXPECT_OK(Build(kEveryEffect));
  ExpectRefused(
      {
          {"\"4\" state", "'2 * 2' state", "must be a plain number"},
          {"state: true", "state: true length: 'rows'", "a state or a scalar cannot have a length"},
          {"length: \"rows\"", "length: 'x'", "no output is named \"x\""},
          {"length: \"rows\"", "length: 'y'", "must be an integer scalar"},
          {"\"rows\" type: I64", "'rows' type: BOOL", "must be an integer scalar"},
          {"\"x\" type: I32", "'x' type: I32 state: true", "only an output of a program"},
          {"entry_points {",
           "entry_points { name: 'other' outputs { name: 'memory' type: F16 shape: '4' state: true "
           "}"
           "programs { targets: 'cuda' } } entry_points {",
           "state \"memory\" has another type or shape"},
      },
      kEveryEffect);
}

TEST(Verifier, HostCallsFilesAndIndirectDispatchesAreChecked) {
  ExpectRefused(
      {
          {"callback: \"count\"", "", "neither a callback nor a plugin"},
          {"callback: \"count\"", "callback: 'a/b'", "callback: name"},
          {"callback: \"count\"", "plugin: 'q'", "no kernel is named \"q\""},
          {"callback: \"count\"", "plugin: 'k'", "has no code for cpu"},
          {"\"count\"", "'count' timeout_milliseconds: 3600001", "the limit is 3600000"},
          {"\"count\"", "'count' write { buffer: 'x' type: I32 }", "only outputs and scratch"},
          {"\"count\"", "'count' read { buffer: 'x' type: I32 shape: '1' strides: '1' }", "dense"},
          {"\"log\"", "'count'", "names both a file and a callback"},
          {"file: \"log\"", "", "file: name is missing"},
          {"position: \"8\"", "position: 'q'", "position"},
          {"buffer: \"x\" type: I32", "buffer: 'x' type: U32", "counts must be an i32 vector"},
          {"grid: [\"4\", \"4\"]", "", "there must be a grid"},
          {"buffer: \"y\" } }", "buffer: 'y' } tile: '4' }", "cannot have tiles"},
          {"entry_points {", "functions {", "it has an indirect dispatch, so it cannot be called"},
      },
      kEveryEffect);
}

TEST(Verifier, NestingIsLimited) {
  std::string command = "fill { to { buffer: 'y' } }";
  for (int depth = 1; depth <= 17; ++depth) {
    command.insert(0, "if { condition { buffer: 'x' type: I8 } else {").append("} }");
    const absl::Status status = Build(WithProgram("commands {" + command + "}")).status();
    EXPECT_TRUE(depth <= 16 ? status.ok() : bool{Refused(status, "limit of 16")}) << status;
  }
}

TEST(Verifier, CountsAreLimitedAndTheFaultIsLocated) {
  v1::Manifest manifest = ParseManifest(EveryCommand());
  auto* dispatch = manifest.mutable_entry_points(0)
                       ->mutable_programs(0)
                       ->mutable_commands(2)
                       ->mutable_dispatch();
  while (dispatch->arguments_size() < 256) dispatch->add_arguments()->set_null(true);
  EXPECT_OK(VerifyManifest(manifest));
  dispatch->add_arguments()->set_null(true);
  std::vector<Step> fault;
  EXPECT_TRUE(Refused(VerifyManifest(manifest, &fault), "argument count is 257; the limit is 256"));
  ASSERT_EQ(fault.size(), 3);
  EXPECT_EQ(fault[2].field_number, v1::Program::kCommandsFieldNumber);
  EXPECT_EQ(fault[2].index, 2);
}

}  // namespace
}  // namespace shunter::module
