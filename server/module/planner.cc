#include "server/module/planner.h"

#include <algorithm>
#include <string>

#include "base/status.h"
#include "server/module/dependencies.h"
#include "server/module/expression.h"
#include "server/module/frame.h"
#include "server/module/inliner.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/operation.h"
#include "server/module/scratch_layout.h"
#include "server/module/tile_chains.h"

namespace shunter::module {
namespace {

using Space = hal::Range::Space;

hal::Plan EmptyPlan(const EntryPoint& entry_point, const CallLayout& layout) {
  hal::Plan plan = {.label = entry_point.label()};
  for (const auto* tensors : {&layout.inputs, &layout.outputs}) {
    for (const TensorLayout& tensor : *tensors) {
      plan.bindings.push_back({tensor.size, tensor.alignment, tensors == &layout.outputs});
    }
  }
  return plan;
}

// Until then, a scratch range's index is a place in `sizes`.
absl::Status PlaceScratch(std::span<const uint64_t> sizes, hal::Plan& plan) {
  std::vector<Lifetime> lifetimes(sizes.size());
  std::vector<hal::Range*> ranges;
  auto chain = plan.chains.begin();
  for (uint32_t i = 0; i < plan.commands.size(); ++i) {
    if (chain != plan.chains.end() && i == chain->end) ++chain;
    // A chain's commands all run at once.
    const bool chained = chain != plan.chains.end() && i >= chain->begin;
    for (const Access& access : AccessesOf(plan.commands[i])) {
      if (access.range->space != Space::kScratch) continue;
      Lifetime& lifetime = lifetimes[access.range->index];
      if (lifetime.size == 0) lifetime = {sizes[access.range->index], chained ? chain->begin : i};
      lifetime.last = chained ? chain->end - 1 : i;
      ranges.push_back(access.range);
    }
  }
  ASSIGN_OR_RETURN(const ScratchLayout layout, LayOutScratch(lifetimes));
  for (hal::Range* range : ranges) range->offset += layout.offsets[std::exchange(range->index, 0)];
  plan.scratch_size = layout.size;
  return absl::OkStatus();
}

// Plans one stage.
class Planner {
 public:
  Planner(const Module& module, const StageAt& at, Target target)
      : at_(at),
        stage_(at.script->stages[at.stage]),
        target_(target),
        frame_(module, at.script->names, at.values),
        inliner_(module, target.name, result_.plan) {}

  absl::StatusOr<StagePlan> Plan(const EntryPoint& entry_point, const CallLayout& layout) && {
    result_.plan = EmptyPlan(entry_point, layout);
    uint32_t binding = 0;
    for (const auto* tensors : {&layout.inputs, &layout.outputs}) {
      for (const TensorLayout& tensor : *tensors) {
        frame_.Bind(tensor.name, {Space::kBinding, binding++, 0, tensor.size});
        types_.bindings.push_back(tensor.type);
      }
    }
    if (at_.script->kept_buffers > kMaxKeptBuffers) {
      return Invalid(at_.script->kept_buffers,
                     " scratch buffers outlast a host step or a pass of a while; the limit is ",
                     kMaxKeptBuffers);
    }
    if (at_.stage == 0) RETURN_IF_ERROR(CheckRequirements(frame_, *at_.script->program));
    RETURN_IF_ERROR(CheckRequirements(frame_, stage_.commands));
    for (const Script::Scratch& scratch : stage_.scratch) {
      RETURN_IF_ERROR(scratch.kept ? AddKeptScratch(*scratch.declared, *scratch.kept)
                                   : inliner_.AddScratch(frame_, *scratch.declared));
    }
    RETURN_IF_ERROR(inliner_.AddCommands(frame_, stage_.commands));
    if (stage_.grid) SetGrid(*stage_.grid);
    for (const auto& [listed, variable, axis] : stage_.reads) {
      const v1::Command& command = *listed.command;
      RETURN_IF_ERROR(
          WithContext(command.has_read() ? AddFetch(command) : AddCount(command.dispatch(), axis),
                      listed.Label()));
    }
    if (const std::optional<ListedCommand>& action = stage_.action) {
      RETURN_IF_ERROR(WithContext(AddAction(*action->command), action->Label()));
    }
    if (const std::optional<ListedCommand>& test = stage_.test) {
      RETURN_IF_ERROR(WithContext(AddFetch(*test->command), test->Label()));
    }
    RETURN_IF_ERROR(target_.one_by_one ? LayOutInPieces() : LayOutWhole());
    return std::move(result_);
  }

 private:
  absl::Status LayOutWhole() {
    if (target_.chains_tiles) RETURN_IF_ERROR(ChainTiles(result_.plan));
    RETURN_IF_ERROR(PlaceScratch(inliner_.scratch_sizes(), result_.plan));
    FindDependencies(result_.plan.commands);
    return absl::OkStatus();
  }

  absl::Status LayOutInPieces() {
    types_.scratch = inliner_.scratch_types();
    std::vector<WrittenTypes> written;
    if (target_.watches) written = PrepareToWatch(types_, inliner_.scratch_sizes(), result_.plan);
    RETURN_IF_ERROR(PlaceScratch(inliner_.scratch_sizes(), result_.plan));
    result_.pieces = TakeApart(result_.plan, written);
    return absl::OkStatus();
  }

  // Makes the first command direct, with the counts that the host has read.
  void SetGrid(uint32_t variable) {
    std::vector<hal::Command>& commands = result_.plan.commands;
    auto* dispatch =
        commands.empty() ? nullptr : std::get_if<hal::Dispatch>(&commands[0].operation);
    // It has been left out if its grid is empty.
    if (dispatch == nullptr || !dispatch->counts) return;
    const size_t axes = dispatch->counts->size / sizeof(int32_t);
    std::copy_n(at_.values.begin() + variable, axes, dispatch->grid.begin());
    dispatch->counts.reset();
    if (std::ranges::count(dispatch->grid, 0) != 0) commands.erase(commands.begin());
  }

  absl::Status AddCount(const v1::Dispatch& dispatch, int axis) {
    ASSIGN_OR_RETURN(hal::Range count, PlanCounts(frame_, dispatch));
    count.size = sizeof(int32_t);
    count.offset += axis * count.size;
    ASSIGN_OR_RETURN(const int64_t most,
                     frame_.Evaluate("grid axis", dispatch.grid(axis), 0, kMaxGridAxis));
    result_.step.fetches.push_back({count, DataType::kI32, 0, most});
    return absl::OkStatus();
  }

  absl::Status AddAction(const v1::Command& command) {
    HostStep& step = result_.step;
    if (const v1::FileTransfer* transfer = FileTransferOf(command)) {
      ASSIGN_OR_RETURN(step.tensors.emplace_back().range, frame_.PlanRange(transfer->range()));
      ASSIGN_OR_RETURN(step.position,
                       frame_.Evaluate("position", transfer->position(), 0, INT64_MAX - kMaxBytes));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(step.tensors, PlanTensors(frame_, command));
    uint64_t bytes = 0;
    for (const hal::View& tensor : step.tensors) bytes += tensor.range.size;
    if (bytes <= kMaxHostBytes) return absl::OkStatus();
    return Invalid("its tensors have ", bytes, " bytes; the limit is ", FormatBytes(kMaxHostBytes));
  }

  absl::Status AddKeptScratch(const v1::Scratch& scratch, uint32_t buffer) {
    ASSIGN_OR_RETURN(const uint64_t size, frame_.SizeOfScratch(scratch));
    std::vector<hal::Plan::Binding>& bindings = result_.plan.bindings;
    frame_.Bind(scratch.name(), {Space::kBinding, static_cast<uint32_t>(bindings.size()), 0, size});
    bindings.push_back({size, hal::kAlignment, true});
    types_.bindings.push_back(static_cast<DataType>(scratch.type()));
    result_.step.kept.push_back({buffer, size});
    return absl::OkStatus();
  }

  absl::Status AddFetch(const v1::Command& command) {
    HostStep& step = result_.step;
    ASSIGN_OR_RETURN(
        const hal::View element,
        frame_.PlanView(command.has_read() ? command.read().from() : ConditionOf(command)));
    step.fetches.push_back({element.range, element.type});
    if (command.has_while_()) {
      ASSIGN_OR_RETURN(step.cap, frame_.Evaluate("cap", command.while_().cap(), 0, INT64_MAX));
    }
    return absl::OkStatus();
  }

  const StageAt& at_;
  const Script::Stage& stage_;
  const Target target_;
  StagePlan result_;
  BufferTypes types_;
  Frame frame_;
  Inliner inliner_;
};

}  // namespace

bool OutputsAreEmpty(const CallLayout& layout) {
  return std::ranges::all_of(layout.outputs, [](const auto& output) { return output.size == 0; });
}

absl::StatusOr<const v1::Program*> ChooseProgram(const EntryPoint& entry_point,
                                                 const CallLayout& layout,
                                                 std::string_view target) {
  const auto& programs = entry_point.manifest().programs();
  const auto serves = [&](const v1::Program& program) { return ListsTarget(program, target); };
  if (OutputsAreEmpty(layout) && std::ranges::any_of(programs, serves) &&
      std::ranges::none_of(programs, HasHostSteps)) {
    return nullptr;
  }
  return FindProgram(entry_point, layout, target);
}

absl::StatusOr<const v1::Program*> FindProgram(const EntryPoint& entry_point,
                                               const CallLayout& layout, std::string_view target) {
  const auto holds = [&](const std::string& text) -> absl::StatusOr<int64_t> {
    ASSIGN_OR_RETURN(const Expression when, Expression::Parse(text, entry_point.dimension_names()));
    return when.Evaluate(layout.dimensions);
  };
  for (const v1::Program& program : entry_point.manifest().programs()) {
    if (!ListsTarget(program, target)) continue;
    if (program.when().empty()) return &program;
    const absl::StatusOr<int64_t> chosen = holds(program.when());
    if (!chosen.ok()) return WithContext(chosen.status(), entry_point.LabelAt(layout.dimensions));
    if (*chosen != 0) return &program;
  }
  return absl::FailedPreconditionError(entry_point.label() + " has no program for " +
                                       std::string(target));
}

absl::StatusOr<StagePlan> PlanStage(const Module& module, const EntryPoint& entry_point,
                                    const CallLayout& layout, const StageAt& at, Target target) {
  absl::StatusOr<StagePlan> planned = Planner(module, at, target).Plan(entry_point, layout);
  if (planned.ok()) return planned;
  std::string label = entry_point.LabelAt(layout.dimensions);
  const char* separator = " with ";
  for (const uint32_t variable : at.script->stages[at.stage].variables) {
    absl::StrAppend(&label, std::exchange(separator, ", "), at.script->names[variable], "=",
                    at.values[variable]);
  }
  return WithContext(planned.status(), label);
}

absl::StatusOr<hal::Plan> MakePlan(const Module& module, const EntryPoint& entry_point,
                                   const CallLayout& layout, Target target) {
  ASSIGN_OR_RETURN(const v1::Program* program, ChooseProgram(entry_point, layout, target.name));
  if (program == nullptr) return EmptyPlan(entry_point, layout);
  if (const char* step = NameHostStep(program->commands(), target.dispatches_indirectly)) {
    return absl::FailedPreconditionError(entry_point.LabelAt(layout.dimensions) +
                                         ": the program has " + step);
  }
  const Script script = Script::Of(entry_point, *program, target.dispatches_indirectly);
  ASSIGN_OR_RETURN(StagePlan planned,
                   PlanStage(module, entry_point, layout, {&script, 0, layout.dimensions}, target));
  return std::move(planned.plan);
}

}  // namespace shunter::module
