#include "server/module/planner.h"

#include <algorithm>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/code.h"
#include "server/module/dependencies.h"
#include "server/module/expression.h"
#include "server/module/invalid.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"
#include "server/module/operands.h"
#include "server/module/scratch_layout.h"
#include "server/module/spirv_kernels.h"

namespace shunter::module {
namespace {

using Space = hal::Range::Space;
// Nothing for a command that has no work at this shape.
using Planned = absl::StatusOr<std::optional<decltype(hal::Command::operation)>>;

hal::Plan EmptyPlan(const EntryPoint& entry_point, const CallLayout& layout) {
  hal::Plan plan = {.label = entry_point.label()};
  for (const auto* tensors : {&layout.inputs, &layout.outputs}) {
    for (const TensorLayout& tensor : *tensors) {
      plan.bindings.push_back({tensor.size, tensor.alignment, tensors == &layout.outputs});
    }
  }
  return plan;
}

// Plans one stage. Until PlaceScratch, a scratch range's index is that of its buffer.
class Planner {
 public:
  Planner(const Module& module, const StageAt& at)
      : module_(module), at_(at), stage_(at.script->stages[at.stage]) {}

  absl::StatusOr<StagePlan> Plan(const EntryPoint& entry_point, const CallLayout& layout) {
    StagePlan result = {EmptyPlan(entry_point, layout)};
    uint32_t binding = 0;
    for (const auto* tensors : {&layout.inputs, &layout.outputs}) {
      for (const TensorLayout& tensor : *tensors) {
        buffers_[tensor.name] = {Space::kBinding, binding++, 0, tensor.size};
      }
    }
    if (at_.script->kept_buffers > kMaxKeptBuffers) {
      return Invalid(at_.script->kept_buffers,
                     " scratch buffers outlast a read, an if or a pass of a while; the limit is ",
                     kMaxKeptBuffers);
    }
    RETURN_IF_ERROR(CheckRequirements());
    for (const Script::Scratch& scratch : stage_.scratch) {
      RETURN_IF_ERROR(
          WithContext(AddScratch(scratch, result), "scratch " + Quote(scratch.declared->name())));
    }
    for (const ListedCommand& listed : stage_.commands) {
      if (listed.command->has_require()) continue;
      Planned operation = PlanCommand(*listed.command);
      if (!operation.ok()) return WithContext(operation.status(), listed.Label());
      if (*operation) result.plan.commands.push_back({listed.Label(), **std::move(operation)});
    }
    for (const auto& [listed, variable] : stage_.reads) {
      RETURN_IF_ERROR(WithContext(AddFetch(*listed.command, result.step), listed.Label()));
    }
    if (const std::optional<ListedCommand>& test = stage_.test) {
      RETURN_IF_ERROR(WithContext(AddFetch(*test->command, result.step), test->Label()));
    }
    RETURN_IF_ERROR(PlaceScratch(result.plan));
    FindDependencies(result.plan.commands);
    return result;
  }

 private:
  // These come first, since they say best what is wrong.
  absl::Status CheckRequirements() {
    const auto check = [&](const v1::Requirement& requirement) -> absl::Status {
      ASSIGN_OR_RETURN(const int64_t holds,
                       Evaluate("requirement", requirement.holds(), INT64_MIN, INT64_MAX));
      return holds == 0 ? Invalid(requirement.message()) : absl::OkStatus();
    };
    if (at_.stage == 0) {
      for (const auto& each : at_.script->program->requirements()) RETURN_IF_ERROR(check(each));
    }
    for (const auto& [command, number] : stage_.commands) {
      if (command->has_require()) RETURN_IF_ERROR(check(command->require()));
    }
    return absl::OkStatus();
  }

  absl::Status AddScratch(const Script::Scratch& scratch, StagePlan& result) {
    ASSIGN_OR_RETURN(const uint64_t size, Evaluate("size", scratch.declared->size(), 0, kMaxBytes));
    hal::Range& range = buffers_[scratch.declared->name()];
    if (scratch.kept) {
      range = {Space::kBinding, static_cast<uint32_t>(result.plan.bindings.size()), 0, size};
      result.plan.bindings.push_back({size, hal::kAlignment, true});
      result.step.kept.push_back({*scratch.kept, size});
    } else {
      range = {Space::kScratch, static_cast<uint32_t>(scratch_sizes_.size()), 0, size};
      scratch_sizes_.push_back(size);
    }
    return absl::OkStatus();
  }

  absl::Status AddFetch(const v1::Command& command, HostStep& step) {
    ASSIGN_OR_RETURN(step.fetches.emplace_back(),
                     PlanView(command.has_read() ? command.read().from() : ConditionOf(command)));
    if (command.has_while_()) {
      ASSIGN_OR_RETURN(step.cap, Evaluate("cap", command.while_().cap(), 0, INT64_MAX));
    }
    return absl::OkStatus();
  }

  // Empty text is 0. A program repeats few expressions many times, so each is worked out once.
  absl::StatusOr<int64_t> Evaluate(const char* what, const std::string& text, int64_t least,
                                   int64_t most) {
    const auto [known, added] = values_.try_emplace(text, 0);
    if (added && !text.empty()) {
      ASSIGN_OR_RETURN(const Expression expression, Expression::Parse(text, at_.script->names));
      ASSIGN_OR_RETURN(known->second, expression.Evaluate(at_.values));
    }
    const int64_t value = known->second;
    if (value >= least && value <= most) return value;
    return Invalid(what, " ", Quote(text), " is ", value, ", expected ", least, " to ", most);
  }

  hal::Range WholeBuffer(const std::string& name) const {
    if (const auto found = buffers_.find(name); found != buffers_.end()) return found->second;
    const uint32_t weight = *module_.FindWeight(name);
    return {Space::kWeight, weight, 0,
            module_.manifest().weights(static_cast<int>(weight)).data().size()};
  }

  absl::StatusOr<hal::Range> Slice(const std::string& buffer, uint64_t offset,
                                   uint64_t size) const {
    hal::Range range = WholeBuffer(buffer);
    if (offset + size > range.size) {
      if (size != 0) {
        return Invalid(size, " bytes at offset ", offset, " are out of range: ", Quote(buffer),
                       " has ", range.size);
      }
      // A fixed offset into a tensor is past its end when the tensor is empty.
      offset = 0;
    }
    range.offset = offset;
    range.size = size;
    return range;
  }

  absl::StatusOr<hal::Range> PlanRange(const v1::Range& range) {
    ASSIGN_OR_RETURN(const uint64_t offset, Evaluate("offset", range.offset(), 0, kMaxBytes));
    if (!range.size().empty()) {
      ASSIGN_OR_RETURN(const uint64_t size, Evaluate("size", range.size(), 0, kMaxBytes));
      return Slice(range.buffer(), offset, size);
    }
    const uint64_t whole = WholeBuffer(range.buffer()).size;
    if (offset > whole && whole != 0) {
      return Invalid("offset ", offset, " is out of range: ", Quote(range.buffer()), " has ", whole,
                     " bytes");
    }
    return Slice(range.buffer(), offset, whole - std::min(offset, whole));
  }

  absl::StatusOr<hal::View> PlanView(const v1::View& declared) {
    hal::View view = {.type = static_cast<DataType>(declared.type())};
    for (const std::string& text : declared.shape()) {
      ASSIGN_OR_RETURN(view.shape.emplace_back(), Evaluate("extent", text, 0, kMaxBytes));
    }
    ASSIGN_OR_RETURN(const uint64_t dense_size, DenseSize(view.type, view.shape));
    for (const std::string& text : declared.strides()) {
      ASSIGN_OR_RETURN(view.strides.emplace_back(), Evaluate("stride", text, 0, kMaxBytes));
    }
    if (view.strides.empty() && !view.shape.empty()) {
      view.strides.assign(view.shape.size(), 1);
      for (size_t axis = view.shape.size() - 1; axis > 0; --axis) {
        view.strides[axis - 1] = view.strides[axis] * std::max<int64_t>(view.shape[axis], 1);
      }
    }
    const int64_t element = SizeOf(view.type);
    int64_t size = dense_size == 0 ? 0 : element;
    for (size_t axis = 0; dense_size != 0 && axis < view.shape.size(); ++axis) {
      int64_t reach = 0;
      if (__builtin_mul_overflow(view.strides[axis] * element, view.shape[axis] - 1, &reach) ||
          reach > kMaxBytes) {
        return Invalid(view.shape[axis], " elements at stride ", view.strides[axis],
                       " overflow the size limit of ", FormatBytes(kMaxBytes));
      }
      size += reach;
    }
    ASSIGN_OR_RETURN(const int64_t offset, Evaluate("offset", declared.offset(), 0, kMaxBytes));
    if (offset % element != 0) {
      return Invalid("offset ", offset, " is not a multiple of the element size, ", element);
    }
    ASSIGN_OR_RETURN(view.range, Slice(declared.buffer(), offset, size));
    return view;
  }

  absl::StatusOr<hal::Argument> PlanArgument(const v1::Argument& argument) {
    switch (argument.value_case()) {
      case v1::Argument::kRead:
      case v1::Argument::kWrite: {
        const bool written = argument.has_write();
        ASSIGN_OR_RETURN(const hal::Range range,
                         PlanRange(written ? argument.write() : argument.read()));
        return hal::Argument(hal::BufferArgument{range, written});
      }
      case v1::Argument::kI32: {
        ASSIGN_OR_RETURN(const int64_t value,
                         Evaluate("i32", argument.i32(), INT32_MIN, INT32_MAX));
        return hal::Argument(static_cast<int32_t>(value));
      }
      case v1::Argument::kI64: {
        ASSIGN_OR_RETURN(const int64_t value,
                         Evaluate("i64", argument.i64(), INT64_MIN, INT64_MAX));
        return hal::Argument(value);
      }
      case v1::Argument::kF32:
        return hal::Argument(argument.f32());
      case v1::Argument::kF64:
        return hal::Argument(argument.f64());
      default:
        return hal::Argument(nullptr);
    }
  }

  Planned PlanDispatch(const v1::Dispatch& declared) {
    hal::Dispatch dispatch = {.kernel = *module_.FindKernel(declared.kernel())};
    for (int axis = 0; axis < declared.grid_size(); ++axis) {
      ASSIGN_OR_RETURN(dispatch.grid[axis],
                       Evaluate("grid axis", declared.grid(axis), 0, kMaxGridAxis));
    }
    if (std::ranges::count(dispatch.grid, 0) != 0) return std::nullopt;
    if (int64_t{dispatch.grid[0]} * dispatch.grid[1] > kMaxWorkgroups / dispatch.grid[2]) {
      return Invalid("grid [", absl::StrJoin(dispatch.grid, ","), "] is over the limit of ",
                     kMaxWorkgroups, " workgroups");
    }
    dispatch.arguments.reserve(declared.arguments_size());
    for (int i = 0; i < declared.arguments_size(); ++i) {
      const absl::StatusOr<hal::Argument> argument = PlanArgument(declared.arguments(i));
      if (!argument.ok()) return WithContext(argument.status(), absl::StrCat("argument ", i));
      dispatch.arguments.push_back(*argument);
    }
    return dispatch;
  }

  Planned PlanCopy(const v1::Copy& copy) {
    ASSIGN_OR_RETURN(const hal::Range from, PlanRange(copy.from()));
    ASSIGN_OR_RETURN(const hal::Range to, PlanRange(copy.to()));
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

  Planned PlanCommand(const v1::Command& command) {
    if (command.has_dispatch()) return PlanDispatch(command.dispatch());
    if (command.has_copy()) return PlanCopy(command.copy());
    if (command.has_fill()) {
      ASSIGN_OR_RETURN(const hal::Range to, PlanRange(command.fill().to()));
      if (to.size == 0) return std::nullopt;
      return hal::Fill{to, static_cast<uint8_t>(command.fill().byte())};
    }
    Views views;
    for (const Operand& operand : OperandsOf(command)) {
      absl::StatusOr<hal::View> view = PlanView(*operand.view);
      if (!view.ok()) return WithContext(view.status(), operand.role);
      if (operand.written && view->range.size == 0) return std::nullopt;
      views[operand.role] = *std::move(view);
    }
    return PlanLibraryCall(command, std::move(views));
  }

  absl::Status PlaceScratch(hal::Plan& plan) const {
    std::vector<Lifetime> lifetimes(scratch_sizes_.size());
    std::vector<hal::Range*> ranges;
    for (uint32_t i = 0; i < plan.commands.size(); ++i) {
      for (const Access& access : AccessesOf(plan.commands[i])) {
        if (access.range->space != Space::kScratch) continue;
        Lifetime& lifetime = lifetimes[access.range->index];
        if (lifetime.size == 0) lifetime = {scratch_sizes_[access.range->index], i};
        lifetime.last = i;
        ranges.push_back(access.range);
      }
    }
    ASSIGN_OR_RETURN(const ScratchLayout layout, LayOutScratch(lifetimes));
    for (hal::Range* range : ranges)
      range->offset += layout.offsets[std::exchange(range->index, 0)];
    plan.scratch_size = layout.size;
    return absl::OkStatus();
  }

  const Module& module_;
  const StageAt& at_;
  const Script::Stage& stage_;
  absl::flat_hash_map<std::string_view, int64_t> values_;
  // Inputs, outputs and scratch.
  absl::flat_hash_map<std::string_view, hal::Range> buffers_;
  std::vector<uint64_t> scratch_sizes_;
};

hal::KernelSource SourceOf(const Module& module, const v1::Kernel& kernel,
                           std::string_view target) {
  using Format = hal::KernelCode::Format;
  hal::KernelSource source = {.name = kernel.name()};
  for (const v1::Code& code : kernel.code()) {
    if (TargetOf(code) != target) continue;
    hal::KernelCode form = {.architecture = code.architecture(),
                            .bytes = module.BytesOf(code.data()),
                            .symbol = SymbolOf(kernel, code),
                            .shared_bytes = code.shared_bytes(),
                            .cooperative = code.cooperative(),
                            .programmatic_launch = code.programmatic_launch()};
    if (code.format() == v1::Code::CUBIN) form.format = Format::kCubin;
    if (code.format() == v1::Code::PTX) form.format = Format::kPtx;
    if (code.format() == v1::Code::SPIRV) form.format = Format::kSpirv;
    std::ranges::copy(code.block(), form.block.begin());
    std::ranges::copy(code.cluster(), form.cluster.begin());
    source.code.push_back(std::move(form));
  }
  return source;
}

hal::ModelSource SourceOf(const Module& module, const EntryPoint& entry_point) {
  const auto bytes_of = [&](const std::string& weight) {
    const int index = static_cast<int>(*module.FindWeight(weight));
    return module.BytesOf(module.manifest().weights(index).data());
  };
  const v1::Onnx& onnx = entry_point.manifest().onnx();
  hal::ModelSource source = {entry_point.label(), bytes_of(onnx.weight())};
  for (const v1::Onnx::ExternalData& file : onnx.external_data()) {
    source.external_data.emplace_back(file.location(), bytes_of(file.weight()));
  }
  return source;
}

absl::Status AddNeeds(const Module& module, const v1::Command& command,
                      const hal::DeviceInfo& device, Needs& needs) {
  if ((command.has_convolution() && !device.capabilities.convolution) ||
      (command.has_attention() && !device.capabilities.attention)) {
    return absl::FailedPreconditionError(
        absl::StrCat("a ", device.target, " device cannot run ",
                     command.has_attention() ? "attention" : "convolution", " commands"));
  }
  if (const auto type = static_cast<DataType>(command.gemm().out().type());
      (SizeOf(type) == 2 && !device.capabilities.gemm_16_bit) ||
      (type == DataType::kF64 && !device.capabilities.gemm_f64)) {
    return absl::FailedPreconditionError(
        absl::StrCat(device.description, " cannot run a gemm of ", NameOf(type)));
  }
  if (command.has_dispatch()) {
    const int index = static_cast<int>(*module.FindKernel(command.dispatch().kernel()));
    if (!needs.kernels[index]) {
      needs.kernels[index] = SourceOf(module, module.manifest().kernels(index), device.target);
    }
  }
  for (const Operand& operand : OperandsOf(command)) {
    if (const std::optional<uint32_t> index = module.FindWeight(operand.buffer())) {
      needs.weights[*index] =
          module.BytesOf(module.manifest().weights(static_cast<int>(*index)).data());
    }
  }
  return absl::OkStatus();
}

absl::Status AddSpirvInterfaces(const Module& module, Needs& needs) {
  ASSIGN_OR_RETURN(SpirvInterfaces interfaces, CheckSpirvKernels(module));
  for (size_t kernel = 0; kernel < needs.kernels.size(); ++kernel) {
    if (!needs.kernels[kernel]) continue;
    for (size_t form = 0; form < interfaces[kernel].size(); ++form) {
      needs.kernels[kernel]->code[form].spirv = std::move(interfaces[kernel][form]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Needs> ListNeeds(const Module& module, const hal::DeviceInfo& device) {
  if (!module.RunsOn(device.target, device.capabilities.onnx)) {
    if (module.has_onnx()) return absl::FailedPreconditionError(kNoOnnxHere);
    return absl::FailedPreconditionError(
        absl::StrCat("module ", Quote(module.manifest().name()), " has no program for ",
                     device.target, "; it was made for ", absl::StrJoin(module.targets(), ", ")));
  }
  Needs needs;
  needs.kernels.resize(module.manifest().kernels_size());
  needs.weights.resize(module.manifest().weights_size());
  for (const EntryPoint& entry_point : module.entry_points()) {
    if (entry_point.onnx() && device.capabilities.onnx) {
      needs.models.emplace_back(&entry_point, SourceOf(module, entry_point));
    }
    for (const v1::Program& program : entry_point.manifest().programs()) {
      if (!ListsTarget(program, device.target)) continue;
      for (const ListedCommand& listed : ListCommands(program)) {
        const v1::Command& command = *listed.command;
        if (const absl::Status status = AddNeeds(module, command, device, needs); !status.ok()) {
          return WithContext(status, entry_point.label() + ": " + listed.Label());
        }
      }
    }
  }
  if (device.target == "vulkan") RETURN_IF_ERROR(AddSpirvInterfaces(module, needs));
  return needs;
}

absl::StatusOr<const v1::Program*> ChooseProgram(const EntryPoint& entry_point,
                                                 const CallLayout& layout,
                                                 std::string_view target) {
  const auto holds = [&](const std::string& text) -> absl::StatusOr<int64_t> {
    ASSIGN_OR_RETURN(const Expression when, Expression::Parse(text, entry_point.dimension_names()));
    return when.Evaluate(layout.dimensions);
  };
  for (const v1::Program& program : entry_point.manifest().programs()) {
    if (!ListsTarget(program, target)) continue;
    if (std::ranges::all_of(layout.outputs, [](const auto& output) { return output.size == 0; }) &&
        std::ranges::none_of(entry_point.manifest().programs(), HasHostSteps)) {
      return nullptr;
    }
    if (program.when().empty()) return &program;
    const absl::StatusOr<int64_t> chosen = holds(program.when());
    if (!chosen.ok()) return WithContext(chosen.status(), entry_point.LabelAt(layout.dimensions));
    if (*chosen != 0) return &program;
  }
  return absl::FailedPreconditionError(entry_point.label() + " has no program for " +
                                       std::string(target));
}

absl::StatusOr<StagePlan> PlanStage(const Module& module, const EntryPoint& entry_point,
                                    const CallLayout& layout, const StageAt& at) {
  absl::StatusOr<StagePlan> planned = Planner(module, at).Plan(entry_point, layout);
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
                                   const CallLayout& layout, std::string_view target) {
  ASSIGN_OR_RETURN(const v1::Program* program, ChooseProgram(entry_point, layout, target));
  if (program == nullptr) return EmptyPlan(entry_point, layout);
  if (HasHostSteps(*program)) {
    return absl::FailedPreconditionError(entry_point.LabelAt(layout.dimensions) +
                                         ": the program has a read, an if or a while");
  }
  const Script script = Script::Of(entry_point, *program);
  ASSIGN_OR_RETURN(StagePlan planned,
                   PlanStage(module, entry_point, layout, {&script, 0, layout.dimensions}));
  return std::move(planned.plan);
}

}  // namespace shunter::module
