#include "server/module/tool/trial.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "server/module/planner.h"

namespace shunter::module {
namespace {

// All dimensions at one end of their ranges, then each in turn at the other end.
std::set<Shape> CornersOf(const v1::EntryPoint& entry_point) {
  Shape least;
  Shape most;
  for (const auto& dimension : entry_point.dimensions()) {
    // An empty call has no commands, so it would prove nothing.
    least.push_back(std::max<int64_t>(dimension.min(), 1));
    most.push_back(dimension.max());
  }
  std::set<Shape> corners = {least, most};
  for (size_t i = 0; i < least.size(); ++i) {
    std::swap(least[i], most[i]);
    corners.insert({least, most});
    std::swap(least[i], most[i]);
  }
  return corners;
}

absl::Status PlanAt(const Module& module, const EntryPoint& entry_point, const Shape& dimensions,
                    const std::string& target) {
  ASSIGN_OR_RETURN(const CallLayout layout, entry_point.LayoutAt(dimensions));
  ASSIGN_OR_RETURN(const v1::Program* program, ChooseProgram(entry_point, layout, target));
  if (program == nullptr) return absl::OkStatus();
  // So an indirect dispatch is planned at its greatest, whatever the device.
  const Target device = {.name = target, .dispatches_indirectly = true};
  const Script script = Script::Of(entry_point, *program, device.dispatches_indirectly);
  StageAt at = {&script, 0, dimensions};
  at.values.resize(script.names.size());
  for (; at.stage < script.stages.size(); ++at.stage) {
    // A later stage may need a variable, or refuse every call that takes its branch.
    const Script::Stage& stage = script.stages[at.stage];
    const auto refuses = [](const ListedCommand& listed) { return listed.command->has_require(); };
    if (at.stage > 0 &&
        (!stage.variables.empty() || std::ranges::any_of(stage.commands, refuses))) {
      continue;
    }
    RETURN_IF_ERROR(PlanStage(module, entry_point, layout, at, device).status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> TryPlanning(const Module& module) {
  std::vector<std::string> warnings;
  for (const EntryPoint& entry_point : module.entry_points()) {
    const std::set<Shape> corners = CornersOf(entry_point.manifest());
    std::set<std::string> targets;
    // Requirements may rule out every corner, and still leave shapes between them.
    bool restricted = false;
    for (const v1::Program& program : entry_point.manifest().programs()) {
      targets.insert(program.targets().begin(), program.targets().end());
      const bool limits = !program.requirements().empty() ||
                          std::ranges::any_of(ListCommands(program), &v1::Command::has_call,
                                              &ListedCommand::command) ||
                          std::ranges::any_of(program.commands(), &v1::Command::has_require);
      restricted |= limits && corners.size() > 1;
    }
    for (const std::string& target : targets) {
      std::vector<absl::Status> failures;
      for (const Shape& corner : corners) {
        const absl::Status status = PlanAt(module, entry_point, corner, target);
        if (!status.ok()) failures.push_back(status);
      }
      if (failures.empty()) continue;
      if (failures.size() == corners.size() && !restricted) {
        return WithContext(failures.front(), "on " + target);
      }
      warnings.push_back("some calls will fail on " + target + ": " +
                         std::string(failures.front().message()));
    }
  }
  return warnings;
}

}  // namespace shunter::module
