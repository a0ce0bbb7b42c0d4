#include "server/module/verifier.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/data_type.h"
#include "base/status.h"
#include "server/module/checks.h"
#include "server/module/code.h"
#include "server/module/container.h"
#include "server/module/entry_point.h"
#include "server/module/expression.h"
#include "server/module/functions.h"
#include "server/module/host_commands.h"
#include "server/module/invalid.h"
#include "server/module/library_call.h"
#include "server/module/limits.h"
#include "server/module/onnx_signature.h"
#include "server/module/operands.h"
#include "server/module/output_roles.h"

namespace shunter::module {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::RepeatedPtrField;
using shunter::v1::Dimension;
using shunter::v1::Parameter;

absl::Status CheckKnownFields(const google::protobuf::Message& message) {
  constexpr const char* kHint = ", which this release does not know; a later one may have made it";
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Invalid(message.GetDescriptor()->name(), " has field ", unknown.field(0).number(),
                   kHint);
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->enum_type() != nullptr) {
      const int value = reflection.GetEnumValue(message, field);
      if (field->enum_type()->FindValueByNumber(value) != nullptr) continue;
      return Invalid(message.GetDescriptor()->name(), " has ", field->name(), " ", value, kHint);
    }
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) {
      RETURN_IF_ERROR(CheckKnownFields(reflection.GetMessage(message, field)));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      RETURN_IF_ERROR(CheckKnownFields(reflection.GetRepeatedMessage(message, field, i)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTensorType(int type, int rank) {
  if (type == shunter::v1::DATA_TYPE_UNSPECIFIED) return Invalid("type is missing");
  if (type == shunter::v1::STRING) return Invalid("only an ONNX model can have strings");
  if (std::cmp_greater(rank, kMaxRank))
    return Invalid("rank is ", rank, "; the limit is ", kMaxRank);
  return absl::OkStatus();
}

class Verifier {
 public:
  explicit Verifier(std::vector<Step>& path) : path_(path) {}

  absl::Status Check(const v1::Manifest& manifest) {
    manifest_ = &manifest;
    RETURN_IF_ERROR(CheckKnownFields(manifest));
    RETURN_IF_ERROR(WithContext(CheckPublicName(manifest.name()), "module"));
    RETURN_IF_ERROR(CheckText("producer", manifest.producer()));
    RETURN_IF_ERROR(Each(manifest.weights(),
                         {"weight", v1::Manifest::kWeightsFieldNumber, 0, kMaxWeights},
                         &Verifier::CheckWeight));
    RETURN_IF_ERROR(Each(manifest.kernels(),
                         {"kernel", v1::Manifest::kKernelsFieldNumber, 0, kMaxKernels},
                         &Verifier::CheckKernel));
    if (!manifest.imports().empty()) return Invalid("only a text manifest may have imports");
    RETURN_IF_ERROR(Each(manifest.functions(),
                         {"function", v1::Manifest::kFunctionsFieldNumber, 0, kMaxFunctions},
                         &Verifier::CheckFunction));
    return Each(manifest.entry_points(),
                {"entry point", v1::Manifest::kEntryPointsFieldNumber, 1, kMaxEntryPoints},
                &Verifier::CheckEntryPoint);
  }

 private:
  struct List {
    const char* noun;
    int field_number;
    int least;
    int most;
  };

  struct Buffer {
    const char* kind;
    bool writable = false;
    uint32_t alignment = kDataAlignment;
    bool weight = false;
    // By the program being checked.
    bool written = false;
    // For scratch whose size uses variables: that size, and the place in `blocks_` of the list of
    // commands that it is declared for.
    const std::string* size = nullptr;
    size_t block = 0;
  };

  template <typename Item>
  absl::Status Each(const RepeatedPtrField<Item>& items, const List& list,
                    absl::Status (Verifier::*check)(const Item&)) {
    RETURN_IF_ERROR(CheckCount(list.noun, items.size(), list.least, list.most));
    for (int i = 0; i < items.size(); ++i) {
      path_.push_back({list.field_number, i});
      if (const absl::Status status = (this->*check)(items[i]); !status.ok()) {
        std::string name;
        if constexpr (requires { items[i].name(); }) name = items[i].name();
        if constexpr (std::is_same_v<Item, v1::Splice>) name = items[i].hook();
        if constexpr (requires { items[i].label(); }) name = items[i].label();
        return WithContext(
            status, absl::StrCat(list.noun, " ", name.empty() ? absl::StrCat(i) : Quote(name)));
      }
      path_.pop_back();
    }
    return absl::OkStatus();
  }

  absl::Status Declare(const std::string& name, const Buffer& buffer) {
    const auto [earlier, added] = buffers_.emplace(name, buffer);
    return added ? absl::OkStatus() : Invalid("the name is already that of ", earlier->second.kind);
  }

  template <typename Item>
  void Forget(const RepeatedPtrField<Item>& buffers) {
    for (const Item& buffer : buffers) buffers_.erase(buffer.name());
  }

  absl::Status CheckExpression(std::string_view what, const std::string& text) const {
    return WithContext(Expression::Parse(text, names_).status(), what);
  }

  absl::Status CheckOptionalExpression(std::string_view what, const std::string& text) const {
    return text.empty() ? absl::OkStatus() : CheckExpression(what, text);
  }

  absl::Status CheckExpressions(const char* what,
                                const RepeatedPtrField<std::string>& texts) const {
    for (const std::string& text : texts) RETURN_IF_ERROR(CheckExpression(what, text));
    return absl::OkStatus();
  }

  absl::Status CheckWeight(const v1::Weight& weight) {
    RETURN_IF_ERROR(CheckPrivateName(weight.name()));
    return Declare(weight.name(), {.kind = "a weight", .weight = true});
  }

  absl::Status CheckKernel(const v1::Kernel& kernel) {
    RETURN_IF_ERROR(CheckPrivateName(kernel.name()));
    if (!kernels_.emplace(kernel.name(), &kernel).second) return Invalid("the name is used twice");
    forms_.clear();
    return Each(kernel.code(), {"code", v1::Kernel::kCodeFieldNumber, 1, kMaxCodesPerKernel},
                &Verifier::CheckCode);
  }

  absl::Status CheckCode(const v1::Code& code) {
    RETURN_IF_ERROR(CheckText("symbol", code.symbol()));
    RETURN_IF_ERROR(CheckCodeFields(code));
    if (forms_.emplace(code.format(), code.architecture()).second) return absl::OkStatus();
    return Invalid("the kernel already has ", v1::Code::Format_Name(code.format()), " code for ",
                   code.architecture());
  }

  absl::Status CheckFunction(const v1::EntryPoint& function) {
    // Each import on the way has lengthened it.
    RETURN_IF_ERROR(CheckPublicName(function.name(), kMaxTextLength));
    RETURN_IF_ERROR(CheckDefinition(function));
    return functions_.Add(function);
  }

  absl::Status CheckEntryPoint(const v1::EntryPoint& entry_point) {
    RETURN_IF_ERROR(CheckPublicName(entry_point.name()));
    RETURN_IF_ERROR(CheckDefinition(entry_point));
    return CheckStatesAgree(entry_point, states_);
  }

  absl::Status CheckDefinition(const v1::EntryPoint& entry_point) {
    using Fields = v1::EntryPoint;
    if (!entry_points_.insert(entry_point.name()).second) return Invalid("the name is used twice");
    RETURN_IF_ERROR(CheckOutputRoles(entry_point));
    if (entry_point.has_onnx()) return VerifyOnnxEntryPoint(*manifest_, entry_point);
    entry_point_ = &entry_point;
    names_.clear();
    targets_.clear();
    RETURN_IF_ERROR(Each(entry_point.dimensions(),
                         {"dimension", Fields::kDimensionsFieldNumber, 0, kMaxDimensions},
                         &Verifier::CheckDimension));
    RETURN_IF_ERROR(Each(entry_point.inputs(),
                         {"input", Fields::kInputsFieldNumber, 0, kMaxParameters},
                         &Verifier::CheckInput));
    RETURN_IF_ERROR(Each(entry_point.outputs(),
                         {"output", Fields::kOutputsFieldNumber, 1, kMaxParameters},
                         &Verifier::CheckOutput));
    RETURN_IF_ERROR(EntryPoint::Create("", entry_point).status());
    RETURN_IF_ERROR(Each(entry_point.programs(),
                         {"program", Fields::kProgramsFieldNumber, 1, kMaxPrograms},
                         &Verifier::CheckProgram));
    for (const auto& [target, unconditional] : targets_) {
      if (unconditional) continue;
      return Invalid("the last program for ", target,
                     " has a `when`, so some calls would have none");
    }
    RETURN_IF_ERROR(ListAttachments(entry_point).status());
    Forget(entry_point.inputs());
    Forget(entry_point.outputs());
    return functions_.HooksOf(entry_point).status();
  }

  // Of a dimension or a variable.
  absl::Status DeclareName(const std::string& name) {
    RETURN_IF_ERROR(CheckLength("name", name, kMaxPublicNameLength));
    if (name.empty() || absl::ascii_isdigit(name.front()) ||
        !std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; })) {
      return Invalid("the name must be ASCII letters, digits and \"_\", with no digit first");
    }
    if (std::ranges::count(names_, name) != 0) return Invalid("the name is used twice");
    names_.push_back(name);
    return absl::OkStatus();
  }

  absl::Status CheckDimension(const Dimension& dimension) {
    RETURN_IF_ERROR(DeclareName(dimension.name()));
    if (dimension.min() < 0 || dimension.max() < std::max<int64_t>(dimension.min(), 1)) {
      return Invalid("min is ", dimension.min(), " and max is ", dimension.max(),
                     ", expected 0 <= min <= max and a max of at least 1");
    }
    return absl::OkStatus();
  }

  absl::Status CheckInput(const Parameter& input) {
    RETURN_IF_ERROR(CheckParameter(input));
    return Declare(input.name(), {"an input", false, AlignmentOf(input)});
  }

  absl::Status CheckOutput(const Parameter& output) {
    RETURN_IF_ERROR(CheckParameter(output));
    return Declare(output.name(), {"an output", true, AlignmentOf(output)});
  }

  absl::Status CheckParameter(const Parameter& parameter) const {
    RETURN_IF_ERROR(CheckPublicName(parameter.name()));
    RETURN_IF_ERROR(CheckTensorType(parameter.type(), parameter.shape_size()));
    const uint32_t element = SizeOf(static_cast<DataType>(parameter.type()));
    const uint32_t alignment = AlignmentOf(parameter);
    if (!std::has_single_bit(alignment) || alignment < element || alignment > kDataAlignment) {
      return Invalid("alignment is ", alignment, ", expected a power of two from ", element, " to ",
                     kDataAlignment);
    }
    return CheckExpressions("shape", parameter.shape());
  }

  absl::Status CheckTargets(const v1::Program& program) {
    if (program.targets().empty())
      return Invalid("targets is missing; list any of cpu, cuda and vulkan");
    for (const std::string& target : program.targets()) {
      if (std::count(kTargets.begin(), kTargets.end(), target) == 0) {
        return Invalid("target ", Quote(target), " is unknown; there are cpu, cuda and vulkan");
      }
      if (std::ranges::count(program.targets(), target) > 1) {
        return Invalid("target ", target, " is listed twice");
      }
      if (std::exchange(targets_[target], program.when().empty())) {
        return Invalid("it would never run on ", target, ": an earlier program has no `when`");
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckProgram(const v1::Program& program) {
    program_ = &program;
    RETURN_IF_ERROR(CheckTargets(program));
    RETURN_IF_ERROR(CheckOptionalExpression("when", program.when()));
    RETURN_IF_ERROR(
        Each(program.requirements(),
             {"requirement", v1::Program::kRequirementsFieldNumber, 0, kMaxRequirements},
             &Verifier::CheckRequirement));
    counts_ = {};
    RETURN_IF_ERROR(CheckBlock(program.commands(), v1::Program::kCommandsFieldNumber,
                               program.scratch(), v1::Program::kScratchFieldNumber));
    for (const Parameter& output : entry_point_->outputs()) {
      const bool optional = output.state() || std::ranges::count(output.shape(), "0") != 0;
      if (!std::exchange(buffers_.at(output.name()).written, false) && !optional) {
        return Invalid("no command writes output ", Quote(output.name()));
      }
    }
    return absl::OkStatus();
  }

  // A list of commands, and any scratch that is theirs. Their variables end with them, as do the
  // last `own_names` to be declared.
  absl::Status CheckBlock(const RepeatedPtrField<v1::Command>& commands, int commands_field,
                          const RepeatedPtrField<v1::Scratch>& scratch, int scratch_field,
                          size_t own_names = 0) {
    if (std::cmp_greater(blocks_.size(), kMaxNesting)) {
      return Invalid("`if`, `while` and splices are nested past the limit of ", kMaxNesting);
    }
    RETURN_IF_ERROR(CheckCount("command", counts_.commands += commands.size(), 0, kMaxCommands));
    RETURN_IF_ERROR(
        CheckCount("scratch", counts_.scratch += scratch.size(), 0, kMaxScratchBuffers));
    blocks_.push_back(names_.size() - own_names);
    block_ = &commands;
    RETURN_IF_ERROR(
        Each(scratch, {"scratch", scratch_field, 0, kMaxScratchBuffers}, &Verifier::CheckScratch));
    RETURN_IF_ERROR(
        Each(commands, {"command", commands_field, 0, kMaxCommands}, &Verifier::CheckCommand));
    Forget(scratch);
    names_.resize(blocks_.back());
    blocks_.pop_back();
    return absl::OkStatus();
  }

  absl::Status CheckRequirement(const v1::Requirement& requirement) {
    if (requirement.message().empty()) return Invalid("message is missing");
    RETURN_IF_ERROR(CheckText("message", requirement.message()));
    return CheckExpression("holds", requirement.holds());
  }

  absl::Status CheckScratch(const v1::Scratch& scratch) {
    RETURN_IF_ERROR(CheckPrivateName(scratch.name()));
    if (scratch.type() == shunter::v1::STRING) return Invalid("scratch cannot hold strings");
    Buffer buffer = {"a scratch buffer", true};
    if (absl::Status status = CheckExpression("size", scratch.size()); !status.ok()) {
      if (std::ranges::none_of(*block_, &v1::Command::has_read)) return status;
      buffer.size = &scratch.size();
      buffer.block = blocks_.size() - 1;
    }
    return Declare(scratch.name(), buffer);
  }

  // At a use of scratch. Once its size is known it stays so.
  absl::Status CheckSizeIsKnown(Buffer& buffer) const {
    if (buffer.size == nullptr) return absl::OkStatus();
    const size_t known =
        buffer.block + 1 < blocks_.size() ? blocks_[buffer.block + 1] : names_.size();
    const std::string& size = *std::exchange(buffer.size, nullptr);
    return WithContext(Expression::Parse(size, std::span(names_).first(known)).status(),
                       "the size of its scratch");
  }

  absl::Status CheckElement(const v1::View& view) const {
    if (!view.shape().empty()) return Invalid("it takes one element, whose view has no shape");
    if (const auto type = static_cast<DataType>(view.type()); type >= DataType::kU64) {
      return Invalid("it takes a bool or an integer that fits in an i64, not ", NameOf(type));
    }
    if (!buffers_.at(view.buffer()).weight) return absl::OkStatus();
    return Invalid(Quote(view.buffer()), " is a weight, which is the same in every call");
  }

  absl::Status CheckRead(const v1::Read& read) {
    RETURN_IF_ERROR(CheckElement(read.from()));
    RETURN_IF_ERROR(CheckCount("read", ++counts_.reads, 0, kMaxVariables));
    return WithContext(DeclareName(read.name()), "variable " + Quote(read.name()));
  }

  absl::Status CheckIf(const v1::If& branch) {
    RETURN_IF_ERROR(CheckElement(branch.condition()));
    path_.push_back({v1::Command::kIfFieldNumber, -1});
    RETURN_IF_ERROR(WithContext(CheckBlock(branch.then(), v1::If::kThenFieldNumber,
                                           branch.then_scratch(), v1::If::kThenScratchFieldNumber),
                                "then"));
    RETURN_IF_ERROR(WithContext(CheckBlock(branch.else_(), v1::If::kElseFieldNumber,
                                           branch.else_scratch(), v1::If::kElseScratchFieldNumber),
                                "else"));
    path_.pop_back();
    return absl::OkStatus();
  }

  absl::Status CheckWhile(const v1::While& loop) {
    RETURN_IF_ERROR(CheckElement(loop.condition()));
    if (loop.cap().empty()) return Invalid("cap is missing");
    RETURN_IF_ERROR(CheckExpression("cap", loop.cap()));
    path_.push_back({v1::Command::kWhileFieldNumber, -1});
    RETURN_IF_ERROR(CheckBlock(loop.body(), v1::While::kBodyFieldNumber, loop.scratch(),
                               v1::While::kScratchFieldNumber));
    path_.pop_back();
    return absl::OkStatus();
  }

  absl::Status CheckCall(const v1::Call& call) {
    RETURN_IF_ERROR(functions_.CheckCall(call, *program_));
    path_.push_back({v1::Command::kCallFieldNumber, -1});
    RETURN_IF_ERROR(Each(call.splices(), {"splice", v1::Call::kSplicesFieldNumber, 0, kMaxHooks},
                         &Verifier::CheckSplice));
    path_.pop_back();
    return absl::OkStatus();
  }

  absl::Status CheckSplice(const v1::Splice& splice) {
    using Fields = v1::Splice;
    RETURN_IF_ERROR(CheckCount("dimension", splice.dimensions_size(), 0, kMaxDimensions));
    for (const std::string& name : splice.dimensions()) {
      RETURN_IF_ERROR(WithContext(DeclareName(name), "dimension " + Quote(name)));
    }
    RETURN_IF_ERROR(Each(splice.read(), {"read", Fields::kReadFieldNumber, 0, kMaxParameters},
                         &Verifier::CheckInput));
    RETURN_IF_ERROR(Each(splice.write(), {"write", Fields::kWriteFieldNumber, 0, kMaxParameters},
                         &Verifier::CheckOutput));
    RETURN_IF_ERROR(CheckNoRoles(splice.read()));
    RETURN_IF_ERROR(CheckNoRoles(splice.write()));
    RETURN_IF_ERROR(CheckSpliceAlone(splice));
    RETURN_IF_ERROR(CheckBlock(splice.commands(), Fields::kCommandsFieldNumber, splice.scratch(),
                               Fields::kScratchFieldNumber, splice.dimensions_size()));
    Forget(splice.read());
    Forget(splice.write());
    return absl::OkStatus();
  }

  absl::Status CheckHook(const v1::Hook& hook) const {
    RETURN_IF_ERROR(CheckPublicName(hook.name()));
    RETURN_IF_ERROR(CheckCount("read", hook.read_size(), 0, kMaxParameters));
    return CheckCount("write", hook.write_size(), 0, kMaxParameters);
  }

  absl::Status CheckCommand(const v1::Command& command) {
    RETURN_IF_ERROR(CheckText("label", command.label()));
    for (const Operand& operand : OperandsOf(command)) {
      RETURN_IF_ERROR(WithContext(CheckOperand(operand), operand.role));
      // A hook may stay empty.
      if (operand.written && !command.has_hook()) buffers_.at(operand.buffer()).written = true;
      const bool dense = command.has_call() || command.has_hook() || command.has_host_call() ||
                         command.has_dispatch();
      if (dense && operand.view != nullptr && !operand.view->strides().empty()) {
        return Invalid(operand.role, " has strides, but must be dense");
      }
    }
    switch (command.operation_case()) {
      case v1::Command::OPERATION_NOT_SET:
        return Invalid("it has no operation");
      case v1::Command::kDispatch:
        return CheckDispatch(command.dispatch());
      case v1::Command::kCopy:
        return absl::OkStatus();
      case v1::Command::kFill:
        if (command.fill().byte() <= UINT8_MAX) return absl::OkStatus();
        return Invalid("byte is ", command.fill().byte(), "; the limit is 255");
      case v1::Command::kRead:
        return CheckRead(command.read());
      case v1::Command::kRequire:
        return CheckRequirement(command.require());
      case v1::Command::kIf:
        return CheckIf(command.if_());
      case v1::Command::kWhile:
        return CheckWhile(command.while_());
      case v1::Command::kCall:
        return CheckCall(command.call());
      case v1::Command::kHook:
        return CheckHook(command.hook());
      case v1::Command::kHostCall: {
        const auto plugin = kernels_.find(command.host_call().plugin());
        return CheckHostCall(command.host_call(),
                             plugin != kernels_.end() ? plugin->second : nullptr);
      }
      case v1::Command::kReadFile:
      case v1::Command::kWriteFile:
        RETURN_IF_ERROR(WithContext(CheckPublicName(FileTransferOf(command)->file()), "file"));
        return CheckOptionalExpression("position", FileTransferOf(command)->position());
      default:
        return VerifyLibraryCall(command);
    }
  }

  absl::Status CheckOperand(const Operand& operand) {
    if (operand.buffer().empty()) return Invalid("buffer is missing");
    const auto found = buffers_.find(operand.buffer());
    if (found == buffers_.end()) {
      return Invalid("no input, output, weight or scratch buffer is named ",
                     Quote(operand.buffer()));
    }
    Buffer& buffer = found->second;
    if (operand.written && !buffer.writable) {
      return Invalid(Quote(operand.buffer()), " is ", buffer.kind,
                     "; only outputs and scratch can be written");
    }
    RETURN_IF_ERROR(CheckSizeIsKnown(buffer));
    if (operand.range != nullptr) {
      RETURN_IF_ERROR(CheckOptionalExpression("offset", operand.range->offset()));
      return CheckOptionalExpression("size", operand.range->size());
    }
    const v1::View& view = *operand.view;
    RETURN_IF_ERROR(CheckTensorType(view.type(), view.shape_size()));
    if (!view.strides().empty() && view.strides_size() != view.shape_size()) {
      return Invalid("there are ", view.strides_size(), " strides for ", view.shape_size(),
                     " axes");
    }
    if (const auto type = static_cast<DataType>(view.type()); SizeOf(type) > buffer.alignment) {
      return Invalid(Quote(view.buffer()), " has an alignment of ", buffer.alignment, ", and ",
                     NameOf(type), " needs ", SizeOf(type));
    }
    RETURN_IF_ERROR(CheckOptionalExpression("offset", view.offset()));
    RETURN_IF_ERROR(CheckExpressions("shape", view.shape()));
    return CheckExpressions("strides", view.strides());
  }

  absl::Status CheckIndirect(const v1::Dispatch& dispatch) const {
    const v1::View& counts = dispatch.counts();
    if (counts.type() != shunter::v1::I32 || counts.shape_size() != 1 || dispatch.grid().empty()) {
      return Invalid("counts must be an i32 vector, and there must be a grid to clamp them to");
    }
    if (buffers_.at(counts.buffer()).weight) {
      return Invalid("counts: ", Quote(counts.buffer()),
                     " is a weight, which is the same in every call");
    }
    const auto untiled = [](const v1::Argument& argument) { return argument.tile().empty(); };
    if (std::ranges::all_of(dispatch.arguments(), untiled)) return absl::OkStatus();
    return Invalid("an indirect dispatch cannot have tiles");
  }

  absl::Status CheckDispatch(const v1::Dispatch& dispatch) {
    const auto kernel = kernels_.find(dispatch.kernel());
    if (kernel == kernels_.end()) return Invalid("no kernel is named ", Quote(dispatch.kernel()));
    for (const std::string& target : program_->targets()) {
      if (std::ranges::count(kernel->second->code(), target, TargetOf) == 0) {
        return Invalid("kernel ", Quote(dispatch.kernel()), " has no code for ", target);
      }
    }
    if (dispatch.grid_size() > 3) {
      return Invalid("grid has ", dispatch.grid_size(), " axes; the limit is 3");
    }
    RETURN_IF_ERROR(CheckExpressions("grid", dispatch.grid()));
    if (dispatch.has_counts()) RETURN_IF_ERROR(CheckIndirect(dispatch));
    RETURN_IF_ERROR(CheckCount("argument", dispatch.arguments_size(), 0, kMaxArguments));
    for (int i = 0; i < dispatch.arguments_size(); ++i) {
      const v1::Argument& argument = dispatch.arguments(i);
      const std::string what = absl::StrCat("argument ", i);
      if (argument.has_i32()) RETURN_IF_ERROR(CheckExpression(what, argument.i32()));
      if (argument.has_i64()) RETURN_IF_ERROR(CheckExpression(what, argument.i64()));
      if (argument.value_case() == v1::Argument::VALUE_NOT_SET ||
          (argument.has_null() && !argument.null())) {
        return Invalid(what, " has no value");
      }
      if (argument.tile().empty()) continue;
      if (!argument.has_read() && !argument.has_write()) {
        return Invalid(what, " has a tile, which is only for `read` and `write`");
      }
      RETURN_IF_ERROR(CheckExpression(what + ": tile", argument.tile()));
    }
    return absl::OkStatus();
  }

  std::vector<Step>& path_;
  const v1::Manifest* manifest_ = nullptr;
  absl::flat_hash_map<std::string_view, const v1::Kernel*> kernels_;
  // With the functions.
  std::set<std::string_view> entry_points_;
  Functions functions_;
  States states_;
  // The weights, and the buffers of the entry point and program being checked.
  absl::flat_hash_map<std::string_view, Buffer> buffers_;

  // Of the kernel being checked.
  std::set<std::pair<int, std::string>> forms_;

  const v1::EntryPoint* entry_point_ = nullptr;
  // The dimensions, and the variables that have been read.
  std::vector<std::string> names_;
  // Whether each target's latest program has no `when`.
  std::map<std::string, bool> targets_;
  const v1::Program* program_ = nullptr;
  struct {
    int commands = 0;
    int scratch = 0;
    int reads = 0;
  } counts_;
  // For each list of commands that is open, how many names there were at its start.
  std::vector<size_t> blocks_;
  // The last list to be opened.
  const RepeatedPtrField<v1::Command>* block_ = nullptr;
};

}  // namespace

absl::Status VerifyManifest(const v1::Manifest& manifest, std::vector<Step>* fault) {
  std::vector<Step> unused;
  return Verifier(fault != nullptr ? *fault : unused).Check(manifest);
}

}  // namespace shunter::module
