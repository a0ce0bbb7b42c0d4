#include "backends/cuda/translate.h"

#include <algorithm>

#include "backends/cuda/dispatch.h"
#include "backends/cuda/library_call.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

using Space = hal::Range::Space;

// Modules' kernels cannot be timed, since they may not survive arbitrary data.
constexpr double kGuessedMicroseconds = 2;

// Adds one step per command. Library calls get their operators afterwards, all together.
class Translator {
 public:
  Translator(const hal::Plan& plan, const hal::Resources& resources, const ByteMover& byte_mover,
             Toolbox& toolbox)
      : plan_(plan), resources_(resources), byte_mover_(byte_mover), toolbox_(toolbox) {}

  absl::Status AddSteps() {
    for (const hal::Command& command : plan_.commands) {
      steps_.push_back({.label = command.label});
      tasks_.push_back({command.after, kGuessedMicroseconds});
      const auto add = [this](const auto& operation) { return Add(operation); };
      RETURN_IF_ERROR(WithContext(std::visit(add, command.operation), command.label));
    }
    return absl::OkStatus();
  }

  absl::Status Solve(Tuner& tuner) {
    const std::vector<absl::StatusOr<Tuner::Solution>> solutions = tuner.Solve(problems_);
    auto solution = solutions.begin();
    for (size_t index = 0; index < steps_.size(); ++index) {
      if (steps_[index].action != nullptr) continue;
      RETURN_IF_ERROR(WithContext(solution->status(), steps_[index].label));
      steps_[index].action = (*solution)->action;
      tasks_[index].microseconds = steps_[index].microseconds = (*solution)->microseconds;
      ++solution;
    }
    return absl::OkStatus();
  }

  // Each branch's workspace follows the plan's own scratch.
  Program Finish(uint32_t most_branches) {
    std::vector<Placement> placements = PlaceOnBranches(tasks_, most_branches);
    std::array<uint64_t, kMostBranches + 1> offsets = {plan_.scratch_size};
    for (size_t index = 0; index < steps_.size(); ++index) {
      uint64_t& size = offsets[placements[index].branch + 1];
      size = std::max(size, steps_[index].action->workspace_size());
      steps_[index].placement = std::move(placements[index]);
    }
    uint64_t end = 0;
    for (uint64_t& offset : offsets) offset = end += RoundUp(offset, hal::kAlignment);
    for (Step& step : steps_) step.workspace_offset = offsets[step.placement.branch];
    return {plan_.label, std::move(steps_), end};
  }

 private:
  absl::Status Add(const hal::Dispatch& dispatch) {
    for (const hal::Argument& argument : dispatch.arguments) {
      if (const auto* buffer = std::get_if<hal::BufferArgument>(&argument)) Use(buffer->range);
    }
    const auto& kernel = static_cast<const Kernel&>(*resources_.kernels[dispatch.kernel]);
    ASSIGN_OR_RETURN(steps_.back().action, MakeDispatch(kernel, dispatch));
    return absl::OkStatus();
  }

  absl::Status Add(const hal::Copy& copy) {
    Use(copy.to);
    Use(copy.from);
    steps_.back().action = byte_mover_.MakeCopy(copy.to.size);
    return absl::OkStatus();
  }

  absl::Status Add(const hal::Fill& fill) {
    Use(fill.to);
    steps_.back().action = byte_mover_.MakeFill(fill.to.size, fill.byte);
    return absl::OkStatus();
  }

  // A library call.
  absl::Status Add(const auto& /*call*/) {
    const hal::Command& command = plan_.commands[steps_.size() - 1];
    for (const std::optional<hal::View>& view : ViewsOf(command)) {
      if (view) {
        Use(view->range);
      } else {
        steps_.back().operands.emplace_back();
      }
    }
    ASSIGN_OR_RETURN(problems_.emplace_back(), ProblemOf(toolbox_, plan_, command));
    return absl::OkStatus();
  }

  // Appends an operand to the last step.
  void Use(const hal::Range& range) {
    Location location = {range.index, range.offset};
    if (range.space == Space::kScratch) location.base = plan_.bindings.size();
    if (range.space == Space::kWeight) {
      location = {Location::kAbsolute, AddressOf({resources_.weights[range.index], range.offset})};
    }
    steps_.back().operands.push_back(location);
  }

  const hal::Plan& plan_;
  const hal::Resources& resources_;
  const ByteMover& byte_mover_;
  Toolbox& toolbox_;
  std::vector<Step> steps_;
  std::vector<Task> tasks_;
  // One for each step that has no action yet.
  std::vector<Problem> problems_;
};

}  // namespace

absl::StatusOr<Program> Translate(const hal::Plan& plan, const hal::Resources& resources,
                                  const ByteMover& byte_mover, Toolbox& toolbox, Tuner& tuner,
                                  uint32_t most_branches) {
  Translator translator(plan, resources, byte_mover, toolbox);
  RETURN_IF_ERROR(translator.AddSteps());
  RETURN_IF_ERROR(translator.Solve(tuner));
  return translator.Finish(most_branches);
}

}  // namespace shunter::cuda
