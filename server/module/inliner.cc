#include "server/module/inliner.h"

#include <algorithm>

#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"
#include "server/module/operation.h"
#include "server/module/planner.h"

namespace shunter::module {
namespace {

absl::Status CheckOneRequirement(Frame& frame, const v1::Requirement& requirement) {
  ASSIGN_OR_RETURN(const int64_t holds,
                   frame.Evaluate("requirement", requirement.holds(), INT64_MIN, INT64_MAX));
  return holds == 0 ? Invalid(requirement.message()) : absl::OkStatus();
}

// What every call of it evaluates, whichever program it then runs.
uint64_t SignatureBytes(const v1::EntryPoint& function) {
  uint64_t bytes = 0;
  for (const auto& input : function.inputs()) bytes += input.ByteSizeLong();
  for (const auto& output : function.outputs()) bytes += output.ByteSizeLong();
  for (const v1::Program& program : function.programs()) bytes += program.when().size();
  return bytes;
}

absl::Status TooMuchExpanded(const std::string& limit) {
  return Invalid("with its calls and splices written out, the program is over the limit of ",
                 limit);
}

}  // namespace

absl::StatusOr<std::vector<hal::View>> PlanTensors(Frame& frame, const v1::Command& command) {
  const std::vector<Operand> operands = OperandsOf(command);
  std::vector<hal::View> tensors;
  for (const Operand& operand : operands) {
    absl::StatusOr<hal::View> tensor = frame.PlanView(*operand.view);
    if (!tensor.ok()) return WithContext(tensor.status(), operand.role);
    for (size_t earlier = 0; operand.written && earlier < tensors.size(); ++earlier) {
      if (!Overlap(tensors[earlier].range, tensor->range)) continue;
      return Invalid(operand.role, " overlaps ", operands[earlier].role, " in ",
                     Quote(operand.buffer()));
    }
    tensors.push_back(*std::move(tensor));
  }
  return tensors;
}

absl::Status CheckRequirements(Frame& frame, const v1::Program& program) {
  for (const auto& each : program.requirements()) RETURN_IF_ERROR(CheckOneRequirement(frame, each));
  return absl::OkStatus();
}

absl::Status CheckRequirements(Frame& frame, std::span<const ListedCommand> commands) {
  for (const auto& [command, number] : commands) {
    if (command->has_require()) RETURN_IF_ERROR(CheckOneRequirement(frame, command->require()));
  }
  return absl::OkStatus();
}

absl::Status Inliner::AddScratch(Frame& frame, const v1::Scratch& scratch) {
  if (std::cmp_equal(scratch_sizes_.size(), kMaxScratchBuffers)) {
    return TooMuchExpanded(absl::StrCat(kMaxScratchBuffers, " scratch buffers"));
  }
  ASSIGN_OR_RETURN(const uint64_t size, frame.SizeOfScratch(scratch));
  frame.Bind(scratch.name(), {.index = static_cast<uint32_t>(scratch_sizes_.size()), .size = size});
  scratch_sizes_.push_back(size);
  scratch_types_.push_back(static_cast<DataType>(scratch.type()));
  return absl::OkStatus();
}

absl::Status Inliner::AddCommands(const Scope& scope, std::span<const ListedCommand> commands) {
  for (const ListedCommand& listed : commands) {
    if (const absl::Status status = AddCommand(scope, listed); !status.ok()) {
      return WithContext(status, listed.Label());
    }
  }
  return absl::OkStatus();
}

absl::Status Inliner::AddCommand(const Scope& scope, const ListedCommand& listed) {
  if (++commands_ > kMaxCommands) return TooMuchExpanded(absl::StrCat(kMaxCommands, " commands"));
  const v1::Command& command = *listed.command;
  if (command.has_require()) return absl::OkStatus();
  if (command.has_call() || command.has_hook()) {
    ASSIGN_OR_RETURN(const Tensors tensors, PlanTensors(scope.frame, command));
    return command.has_call() ? AddCall(scope, command.call(), tensors)
                              : AddHook(scope, command.hook(), tensors);
  }
  ASSIGN_OR_RETURN(auto operation, PlanOperation(module_, scope.frame, command));
  if (operation) plan_.commands.push_back({scope.prefix + listed.Label(), *std::move(operation)});
  return absl::OkStatus();
}

absl::Status Inliner::AddCall(const Scope& scope, const v1::Call& call, const Tensors& tensors) {
  const EntryPoint& function = module_.FunctionNamed(call.function());
  const v1::EntryPoint& declared = function.manifest();
  RETURN_IF_ERROR(Charge(SignatureBytes(declared)));
  const int inputs = declared.inputs_size();
  std::vector<GivenTensor> given(inputs);
  for (int i = 0; i < inputs; ++i) {
    given[i] = {declared.inputs(i).name(), tensors[i].type, tensors[i].shape};
  }
  ASSIGN_OR_RETURN(const CallLayout layout, function.Resolve(given));
  Frame frame(module_, function.dimension_names(), layout.dimensions);
  for (int i = 0; i < inputs; ++i) {
    RETURN_IF_ERROR(Bind(frame, declared.inputs(i), layout.inputs[i].shape, tensors[i]));
  }
  for (int i = 0; i < declared.outputs_size(); ++i) {
    RETURN_IF_ERROR(Bind(frame, declared.outputs(i), layout.outputs[i].shape, tensors[inputs + i]));
  }
  // Only a splice can reach past the outputs.
  const bool spliced = scope.spliced || !call.splices().empty();
  if (!spliced && OutputsAreEmpty(layout)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::Program* program, FindProgram(function, layout, target_));
  RETURN_IF_ERROR(CheckRequirements(frame, *program));
  return AddBlock({frame, call.function() + ": ", &call, &scope, spliced}, *program);
}

absl::Status Inliner::AddHook(const Scope& scope, const v1::Hook& hook, const Tensors& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    RETURN_IF_ERROR(CheckAlignment(absl::StrCat("tensor ", i), tensors[i].range, kHookAlignment));
  }
  for (const Scope* inner = &scope; inner->call != nullptr; inner = inner->caller) {
    const auto splice = std::ranges::find(inner->call->splices(), hook.name(), &v1::Splice::hook);
    if (splice == inner->call->splices().end()) continue;
    return WithContext(AddSplice(*inner->caller, *splice, tensors), "splice " + Quote(hook.name()));
  }
  return absl::OkStatus();
}

absl::Status Inliner::AddSplice(const Scope& owner, const v1::Splice& splice,
                                const Tensors& tensors) {
  const auto parameter = [&](size_t i) -> const shunter::v1::Parameter& {
    const int index = static_cast<int>(i), reads = splice.read_size();
    return index < reads ? splice.read(index) : splice.write(index - reads);
  };
  const std::vector<std::string> names(splice.dimensions().begin(), splice.dimensions().end());
  Shape values(names.size(), -1);
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (int axis = 0; axis < parameter(i).shape_size(); ++axis) {
      const size_t name = std::ranges::find(names, parameter(i).shape(axis)) - names.begin();
      if (name < names.size() && values[name] < 0) values[name] = tensors[i].shape[axis];
    }
  }
  Frame frame(module_, names, values, &owner.frame);
  for (size_t i = 0; i < tensors.size(); ++i) {
    Shape expected;
    for (const std::string& text : parameter(i).shape()) {
      ASSIGN_OR_RETURN(expected.emplace_back(), frame.Evaluate("extent", text, 0, kMaxBytes));
    }
    RETURN_IF_ERROR(Bind(frame, parameter(i), expected, tensors[i]));
  }
  return AddBlock(
      {frame, "splice " + splice.hook() + ": ", owner.call, owner.caller, owner.spliced}, splice);
}

template <typename Block>
absl::Status Inliner::AddBlock(const Scope& scope, const Block& block) {
  if (depth_ == kMaxCallDepth) {
    return Invalid("calls and splices are nested past the limit of ", kMaxCallDepth);
  }
  RETURN_IF_ERROR(Charge(block.ByteSizeLong()));
  const std::vector<ListedCommand> commands = ListOuterCommands(block.commands());
  RETURN_IF_ERROR(CheckRequirements(scope.frame, commands));
  for (const v1::Scratch& each : block.scratch()) RETURN_IF_ERROR(AddScratch(scope.frame, each));
  ++depth_;
  RETURN_IF_ERROR(AddCommands(scope, commands));
  --depth_;
  return absl::OkStatus();
}

absl::Status Inliner::Bind(Frame& frame, const shunter::v1::Parameter& parameter,
                           const Shape& expected, const hal::View& tensor) const {
  const std::string& name = parameter.name();
  if (tensor.shape != expected) {
    return Invalid(Quote(name), " is ", FormatTensorType(tensor.type, tensor.shape), ", expected ",
                   FormatTensorType(tensor.type, expected));
  }
  RETURN_IF_ERROR(CheckAlignment(Quote(name), tensor.range, AlignmentOf(parameter)));
  frame.Bind(name, tensor.range);
  return absl::OkStatus();
}

absl::Status Inliner::CheckAlignment(const std::string& what, const hal::Range& range,
                                     uint32_t needed) const {
  const uint64_t base = range.space == hal::Range::Space::kBinding
                            ? plan_.bindings[range.index].alignment
                            : hal::kAlignment;
  if (range.size == 0 || (base | range.offset) % needed == 0) return absl::OkStatus();
  return Invalid(what, " needs an alignment of ", needed, ", but is at offset ", range.offset,
                 " of a buffer whose alignment is ", base);
}

absl::Status Inliner::Charge(uint64_t bytes) {
  expanded_bytes_ += bytes;
  if (expanded_bytes_ <= kMaxManifestSize) return absl::OkStatus();
  return TooMuchExpanded(FormatBytes(kMaxManifestSize));
}

}  // namespace shunter::module
