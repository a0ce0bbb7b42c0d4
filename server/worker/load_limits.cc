#include "server/worker/load_limits.h"

#include <algorithm>
#include <map>
#include <optional>

#include "base/status.h"
#include "server/module/expression.h"
#include "server/module/operands.h"
#include "server/module/planner.h"

namespace shunter::worker {
namespace {

// Makes a plan of one program's dispatches, in which whatever depends on a dimension is too small
// to break any limit.
class Outliner {
 public:
  Outliner(const module::Module& module, const module::EntryPoint& entry_point)
      : module_(module), plan_{.label = entry_point.label()} {
    for (const auto* tensors :
         {&entry_point.manifest().inputs(), &entry_point.manifest().outputs()}) {
      for (const v1::Parameter& tensor : *tensors) {
        buffers_[tensor.name()] = {.space = hal::Range::Space::kBinding,
                                   .index = static_cast<uint32_t>(plan_.bindings.size())};
        plan_.bindings.push_back({.alignment = module::AlignmentOf(tensor)});
      }
    }
  }

  hal::Plan Outline(const module::v1::Program& program) && {
    AddScratch(program.scratch());
    for (const module::ListedCommand& listed : module::ListCommands(program)) {
      const module::v1::Command& command = *listed.command;
      AddScratch(command.while_().scratch());
      AddUnknown(command.if_().then_scratch());
      AddUnknown(command.if_().else_scratch());
      for (const module::v1::Splice& splice : command.call().splices()) {
        AddUnknown(splice.read());
        AddUnknown(splice.write());
        AddUnknown(splice.scratch());
      }
      if (!command.has_dispatch()) continue;
      hal::Dispatch dispatch = OutlineDispatch(command.dispatch());
      if (std::ranges::count(dispatch.grid, 0) != 0) continue;
      plan_.commands.push_back({listed.Label(), std::move(dispatch)});
    }
    return std::move(plan_);
  }

 private:
  void AddScratch(const google::protobuf::RepeatedPtrField<module::v1::Scratch>& declared) {
    for (const module::v1::Scratch& scratch : declared) {
      buffers_[scratch.name()] = {.size = ConstantOf(scratch.size()).value_or(0)};
    }
  }

  // Two splices or branches may use one name, so nothing is known of theirs.
  void AddUnknown(const auto& declared) {
    for (const auto& buffer : declared) buffers_[buffer.name()] = {};
  }

  // A negative value is left for the planner to refuse.
  static std::optional<uint64_t> ConstantOf(const std::string& text) {
    const auto expression = module::Expression::Parse(text, {});
    const int64_t value = expression.ok() ? expression->Evaluate({}).value_or(-1) : -1;
    return value < 0 ? std::nullopt : std::optional<uint64_t>(value);
  }

  hal::Dispatch OutlineDispatch(const module::v1::Dispatch& declared) const {
    hal::Dispatch dispatch = {.kernel = *module_.FindKernel(declared.kernel())};
    for (int axis = 0; axis < declared.grid_size(); ++axis) {
      dispatch.grid[axis] =
          std::min<uint64_t>(ConstantOf(declared.grid(axis)).value_or(1), UINT32_MAX);
    }
    for (const module::v1::Argument& argument : declared.arguments()) {
      if (argument.has_read() || argument.has_write()) {
        dispatch.arguments.emplace_back(hal::BufferArgument{
            OutlineRange(argument.has_read() ? argument.read() : argument.write())});
      } else if (argument.has_null()) {
        dispatch.arguments.emplace_back(nullptr);
      } else {
        dispatch.arguments.emplace_back(int32_t{0});
      }
    }
    return dispatch;
  }

  hal::Range OutlineRange(const module::v1::Range& declared) const {
    // A size of 0 is one that depends on the shape.
    hal::Range range = {.space = hal::Range::Space::kWeight};
    if (const auto found = buffers_.find(declared.buffer()); found != buffers_.end()) {
      range = found->second;
    } else {
      range.index = *module_.FindWeight(declared.buffer());
      range.size = module_.manifest().weights(static_cast<int>(range.index)).data().size();
    }
    const std::optional<uint64_t> offset =
        declared.offset().empty() ? 0 : ConstantOf(declared.offset());
    if (!declared.size().empty()) {
      range.size = ConstantOf(declared.size()).value_or(1);
    } else {
      range.size = offset && *offset < range.size ? range.size - *offset : 1;
    }
    range.offset = offset.value_or(0);
    return range;
  }

  const module::Module& module_;
  hal::Plan plan_;
  // Inputs, outputs and scratch.
  std::map<std::string, hal::Range> buffers_;
};

std::optional<Shape> FindOnlyShape(const module::EntryPoint& entry_point) {
  Shape dimensions;
  for (const v1::Dimension& dimension : entry_point.manifest().dimensions()) {
    if (dimension.min() != dimension.max()) return std::nullopt;
    dimensions.push_back(dimension.min());
  }
  return dimensions;
}

}  // namespace

absl::Status CheckLimitsAtLoad(hal::Device& device, const module::Module& module,
                               const hal::Resources& resources) {
  if (!device.info().capabilities.has_limits) return absl::OkStatus();
  const std::string& target = device.info().target;
  for (const module::EntryPoint& entry_point : module.functions_and_entry_points()) {
    if (entry_point.onnx()) continue;
    const std::optional<Shape> dimensions = FindOnlyShape(entry_point);
    if (dimensions &&
        std::ranges::none_of(entry_point.manifest().programs(), module::HasHostSteps)) {
      // What the planner refuses is no limit of the device's, and is reported at the call as on
      // any.
      const auto layout = entry_point.LayoutAt(*dimensions);
      if (!layout.ok()) continue;
      const auto plan =
          module::MakePlan(module, entry_point, *layout, module::Target::Of(device.info()));
      if (plan.ok()) RETURN_IF_ERROR(device.CheckLimits(*plan, resources));
      continue;
    }
    for (const module::v1::Program& program : entry_point.manifest().programs()) {
      if (std::ranges::count(program.targets(), target) == 0) continue;
      RETURN_IF_ERROR(
          device.CheckLimits(Outliner(module, entry_point).Outline(program), resources));
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::worker
