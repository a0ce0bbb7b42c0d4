#include "server/module/operation.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"
#include "server/module/operands.h"

namespace shunter::module {
namespace {

PlannedOperation PlanDispatch(const Module& module, Frame& frame, const v1::Dispatch& declared) {
  hal::Dispatch dispatch = {.kernel = *module.FindKernel(declared.kernel())};
  for (int axis = 0; axis < declared.grid_size(); ++axis) {
    ASSIGN_OR_RETURN(dispatch.grid[axis],
                     frame.Evaluate("grid axis", declared.grid(axis), 0, kMaxGridAxis));
  }
  if (std::ranges::count(dispatch.grid, 0) != 0) return std::nullopt;
  if (int64_t{dispatch.grid[0]} * dispatch.grid[1] > kMaxWorkgroups / dispatch.grid[2]) {
    return Invalid("grid [", absl::StrJoin(dispatch.grid, ","), "] is over the limit of ",
                   kMaxWorkgroups, " workgroups");
  }
  if (declared.has_counts()) {
    ASSIGN_OR_RETURN(dispatch.counts, PlanCounts(frame, declared));
  }
  dispatch.arguments.reserve(declared.arguments_size());
  for (int i = 0; i < declared.arguments_size(); ++i) {
    const absl::StatusOr<hal::Argument> argument = frame.PlanArgument(declared.arguments(i));
    if (!argument.ok()) return WithContext(argument.status(), absl::StrCat("argument ", i));
    dispatch.arguments.push_back(*argument);
  }
  return dispatch;
}

PlannedOperation PlanCopy(Frame& frame, const v1::Copy& copy) {
  ASSIGN_OR_RETURN(const hal::Range from, frame.PlanRange(copy.from()));
  ASSIGN_OR_RETURN(const hal::Range to, frame.PlanRange(copy.to()));
  if (from.size != to.size) {
    return Invalid("it copies ", from.size, " bytes of ", Quote(copy.from().buffer()), " to ",
                   to.size, " bytes of ", Quote(copy.to().buffer()));
  }
  if (Overlap(from, to)) {
    return Invalid("the ranges of ", from.size, " bytes at offsets ", from.offset, " and ",
                   to.offset, " of ", Quote(copy.to().buffer()), " overlap");
  }
  if (to.size == 0) return std::nullopt;
  return hal::Copy{from, to};
}

}  // namespace

absl::StatusOr<hal::Range> PlanCounts(Frame& frame, const v1::Dispatch& dispatch) {
  const absl::StatusOr<hal::View> counts = frame.PlanView(dispatch.counts());
  RETURN_IF_ERROR(WithContext(counts.status(), "counts"));
  if (counts->shape.front() == dispatch.grid_size()) return counts->range;
  return Invalid("there are ", counts->shape.front(), " counts for a grid of ",
                 dispatch.grid_size(), " axes");
}

PlannedOperation PlanOperation(const Module& module, Frame& frame, const v1::Command& command) {
  if (command.has_dispatch()) return PlanDispatch(module, frame, command.dispatch());
  if (command.has_copy()) return PlanCopy(frame, command.copy());
  if (command.has_fill()) {
    ASSIGN_OR_RETURN(const hal::Range to, frame.PlanRange(command.fill().to()));
    if (to.size == 0) return std::nullopt;
    return hal::Fill{to, static_cast<uint8_t>(command.fill().byte())};
  }
  Views views;
  for (const Operand& operand : OperandsOf(command)) {
    absl::StatusOr<hal::View> view = frame.PlanView(*operand.view);
    if (!view.ok()) return WithContext(view.status(), operand.role);
    if (operand.written && view->range.size == 0) return std::nullopt;
    views[operand.role] = *std::move(view);
  }
  return PlanLibraryCall(command, std::move(views));
}

}  // namespace shunter::module
