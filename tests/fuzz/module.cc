// Any file is refused with a reason or opens, and then every plan of it stays inside its buffers.
//
// A checksum would stop every mutation, so an input's first byte says what the rest is: a whole
// file, a manifest to seal into one, or a manifest in text form, whose numbers mutate more
// usefully.

#include "server/module/module.h"

#include "server/module/text_format.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/manifests.h"

namespace shunter::module {
namespace {

enum Form : uint8_t { kFile, kBinaryManifest, kTextManifest, kForms };

const std::string& StandardData() {
  static const std::string data = BuildBytes(EveryCommand()).substr(kDataSectionAlignment);
  return data;
}

Opened Open(Form form, const std::string& rest) {
  if (form == kFile) return Module::Open(FileHolding(rest).get(), Module::Checksum::kTrust);
  if (form == kBinaryManifest) return OpenBytes(Seal(rest, StandardData()));
  v1::Manifest manifest;
  if (!ParseText(rest, "text", manifest).ok()) return OpenBytes("");
  return WriteModule(manifest, StandardFiles(), FileHolding("").get());
}

// Calls `check` with the ranges that a command names.
void VisitRanges(const hal::Command& command, const auto& check) {
  const auto views = [&](const std::vector<std::optional<hal::View>>& all) {
    for (const auto& view : all) {
      if (view) check(view->range, view->shape, view->strides, SizeOf(view->type));
    }
  };
  const auto bytes = [&](const hal::Range& range) { check(range, Shape{0}, Shape{0}, 1); };
  if (const auto* copy = std::get_if<hal::Copy>(&command.operation)) {
    EXPECT_EQ(copy->from.size, copy->to.size);
    bytes(copy->from);
    bytes(copy->to);
  } else if (const auto* fill = std::get_if<hal::Fill>(&command.operation)) {
    bytes(fill->to);
  } else if (const auto* gemm = std::get_if<hal::Gemm>(&command.operation)) {
    views({gemm->a, gemm->b, gemm->bias, gemm->out});
  } else if (const auto* convolution = std::get_if<hal::Convolution>(&command.operation)) {
    views({convolution->input, convolution->filter, convolution->bias, convolution->out});
  } else if (const auto* attention = std::get_if<hal::Attention>(&command.operation)) {
    views({attention->query, attention->key, attention->value, attention->out});
  } else {
    for (const hal::Argument& argument : std::get<hal::Dispatch>(command.operation).arguments) {
      if (const auto* buffer = std::get_if<hal::BufferArgument>(&argument)) bytes(buffer->range);
    }
  }
}

void CheckPlan(const Module& module, const hal::Plan& plan) {
  const auto check = [&](const hal::Range& range, const auto& shape, const auto& strides,
                         uint64_t element) {
    // CheckTiles sees to these.
    if (range.space == hal::Range::Space::kTile) return;
    uint64_t size = plan.scratch_size;
    if (range.space == hal::Range::Space::kBinding) size = plan.bindings.at(range.index).size;
    if (range.space == hal::Range::Space::kWeight) {
      size = module.manifest().weights().at(range.index).data().size();
    }
    EXPECT_TRUE(range.offset <= size && range.size <= size - range.offset);
    if (std::ranges::count(shape, 0) > 0) return;
    long double last = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1.0L) * strides[axis];
    EXPECT_LE((last + 1) * element, range.size);
  };
  for (size_t index = 0; index < plan.commands.size(); ++index) {
    VisitRanges(plan.commands[index], check);
    for (const uint32_t earlier : plan.commands[index].after) EXPECT_LT(earlier, index);
  }
}

void CheckTiles(const hal::Plan& plan) {
  for (const hal::TileChain& chain : plan.chains) {
    for (uint32_t index = chain.begin; index < chain.end; ++index) {
      for (const auto& argument :
           std::get<hal::Dispatch>(plan.commands.at(index).operation).arguments) {
        const auto* buffer = std::get_if<hal::BufferArgument>(&argument);
        if (buffer == nullptr || buffer->range.space != hal::Range::Space::kTile) continue;
        const uint64_t latest_start = buffer->range.offset | (hal::kAlignment - 1);
        EXPECT_LE(latest_start + std::min(buffer->tile, buffer->range.size),
                  chain.tile_scratch_size);
      }
    }
  }
}

void PlanStages(const Module& module, const EntryPoint& entry_point, const CallLayout& layout,
                const v1::Program& program, Target target) {
  const Script script = Script::Of(entry_point, program, target.dispatches_indirectly);
  StageAt at = {&script, 0, layout.dimensions};
  at.values.resize(script.names.size(), 2);
  for (; at.stage < script.stages.size(); ++at.stage) {
    const absl::StatusOr<StagePlan> planned = PlanStage(module, entry_point, layout, at, target);
    if (!planned.ok()) continue;
    CheckPlan(module, planned->plan);
    CheckTiles(planned->plan);
    for (const HostStep::Fetch& fetch : planned->step.fetches) {
      EXPECT_EQ(fetch.range.space, hal::Range::Space::kBinding);
      EXPECT_EQ(fetch.range.size, SizeOf(fetch.type));
      EXPECT_LE(fetch.range.offset + fetch.range.size,
                planned->plan.bindings.at(fetch.range.index).size);
    }
  }
}

void PlanEverything(const Module& module) {
  for (const std::string& target : module.targets()) {
    ListNeeds(module, {.target = target, .capabilities = {.convolution = true, .attention = true}})
        .IgnoreError();
    for (const EntryPoint& entry_point : module.entry_points()) {
      std::array<Shape, 3> shapes;
      for (const auto& dimension : entry_point.manifest().dimensions()) {
        shapes[0].push_back(dimension.min());
        shapes[1].push_back(std::clamp<int64_t>(3, dimension.min(), dimension.max()));
        shapes[2].push_back(dimension.max());
      }
      for (const Shape& dimensions : shapes) {
        const absl::StatusOr<CallLayout> layout = entry_point.LayoutAt(dimensions);
        if (!layout.ok()) continue;
        const v1::Program* program = ChooseProgram(entry_point, *layout, target).value_or(nullptr);
        if (program == nullptr) continue;
        for (const bool chains_tiles : {false, true}) {
          PlanStages(module, entry_point, *layout, *program, {target, chains_tiles});
        }
      }
    }
  }
}

void Fuzz(std::string_view input) {
  if (input.empty()) return;
  const auto form = static_cast<Form>(static_cast<uint8_t>(input[0]) % kForms);
  const Opened module = Open(form, std::string(input.substr(1)));
  if (module.ok()) return PlanEverything(**module);
  EXPECT_FALSE(module.status().message().empty());
  if (form != kTextManifest) {
    EXPECT_TRUE(Refused(module));
  }
}

std::vector<std::string> Seeds() {
  const auto seed = [](Form form, const std::string& rest) {
    return static_cast<char>(form) + rest;
  };
  return {seed(kFile, BuildBytes(EveryCommand())),
          seed(kBinaryManifest, Build(EveryCommand()).value()->manifest().SerializeAsString()),
          seed(kBinaryManifest, Build(EveryHostStep()).value()->manifest().SerializeAsString()),
          seed(kTextManifest, EveryCommand()),
          seed(kTextManifest, EveryHostStep()),
          seed(kTextManifest, EveryCall()),
          seed(kBinaryManifest, Build(EveryCall()).value()->manifest().SerializeAsString())};
}

}  // namespace
}  // namespace shunter::module

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  shunter::test::StartFuzzing(std::span(*arguments, *count), shunter::module::Seeds());
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  shunter::module::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
