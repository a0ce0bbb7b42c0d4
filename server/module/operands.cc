#include "server/module/operands.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace shunter::module {
namespace {

void AppendCommand(const v1::Command& command, std::vector<ListedCommand>& listed) {
  listed.push_back({&command, static_cast<int>(listed.size())});
  for (const auto* block :
       {&command.if_().then(), &command.if_().else_(), &command.while_().body()}) {
    for (const v1::Command& inner : *block) AppendCommand(inner, listed);
  }
  for (const v1::Splice& splice : command.call().splices()) {
    for (const v1::Command& inner : splice.commands()) AppendCommand(inner, listed);
  }
}

}  // namespace

std::vector<Operand> OperandsOf(const v1::Command& command) {
  std::vector<Operand> operands;
  const auto read = [&](const char* role, const v1::View& view, bool present = true) {
    if (present) operands.push_back({.role = role, .view = &view});
  };
  const auto write = [&](const v1::View& view) {
    operands.push_back({.role = "out", .view = &view, .written = true});
  };
  const auto list = [&](const char* noun, const auto& views, bool written) {
    for (int i = 0; i < views.size(); ++i) {
      operands.push_back(
          {.role = absl::StrCat(noun, " ", i), .view = &views[i], .written = written});
    }
  };
  switch (command.operation_case()) {
    case v1::Command::kDispatch:
      for (int i = 0; i < command.dispatch().arguments_size(); ++i) {
        const v1::Argument& argument = command.dispatch().arguments(i);
        if (!argument.has_read() && !argument.has_write()) continue;
        operands.push_back({.role = absl::StrCat("argument ", i),
                            .range = argument.has_read() ? &argument.read() : &argument.write(),
                            .written = argument.has_write()});
      }
      read("counts", command.dispatch().counts(), command.dispatch().has_counts());
      break;
    case v1::Command::kCopy:
      operands.push_back({.role = "from", .range = &command.copy().from()});
      operands.push_back({.role = "to", .range = &command.copy().to(), .written = true});
      break;
    case v1::Command::kFill:
      operands.push_back({.role = "to", .range = &command.fill().to(), .written = true});
      break;
    case v1::Command::kGemm:
      write(command.gemm().out());
      read("a", command.gemm().a());
      read("b", command.gemm().b());
      read("bias", command.gemm().bias(), command.gemm().has_bias());
      read("addend", command.gemm().addend(), command.gemm().has_addend());
      break;
    case v1::Command::kConvolution:
      write(command.convolution().out());
      read("input", command.convolution().input());
      read("filter", command.convolution().filter());
      read("bias", command.convolution().bias(), command.convolution().has_bias());
      read("addend", command.convolution().addend(), command.convolution().has_addend());
      break;
    case v1::Command::kAttention:
      write(command.attention().out());
      read("query", command.attention().query());
      read("key", command.attention().key());
      read("value", command.attention().value());
      read("bias", command.attention().bias(), command.attention().has_bias());
      break;
    case v1::Command::kRead:
      read("from", command.read().from());
      break;
    case v1::Command::kIf:
      read("condition", command.if_().condition());
      break;
    case v1::Command::kWhile:
      read("condition", command.while_().condition());
      break;
    case v1::Command::kCall:
      list("input", command.call().inputs(), false);
      list("output", command.call().outputs(), true);
      break;
    case v1::Command::kHook:
      list("read", command.hook().read(), false);
      list("write", command.hook().write(), true);
      break;
    case v1::Command::kHostCall:
      list("read", command.host_call().read(), false);
      list("write", command.host_call().write(), true);
      break;
    case v1::Command::kReadFile:
      operands.push_back({.role = "range", .range = &command.read_file().range(), .written = true});
      break;
    case v1::Command::kWriteFile:
      operands.push_back({.role = "range", .range = &command.write_file().range()});
      break;
    case v1::Command::kRequire:
    case v1::Command::OPERATION_NOT_SET:
      break;
  }
  return operands;
}

std::string ListedCommand::Label() const {
  if (!command->label().empty()) return command->label();
  const auto* field = v1::Command::descriptor()->FindFieldByNumber(command->operation_case());
  if (field == nullptr) return absl::StrCat("command ", number);
  const std::string& what = command->has_dispatch() ? command->dispatch().kernel()
                            : command->has_call()   ? command->call().function()
                                                    : field->name();
  return absl::StrCat("command ", number, " (", what, ")");
}

std::vector<ListedCommand> ListCommands(const v1::Program& program) {
  std::vector<ListedCommand> listed;
  for (const v1::Command& command : program.commands()) AppendCommand(command, listed);
  return listed;
}

std::vector<ListedCommand> ListCommands(const v1::Command& command) {
  std::vector<ListedCommand> listed;
  AppendCommand(command, listed);
  return listed;
}

std::vector<ListedCommand> ListOuterCommands(
    const google::protobuf::RepeatedPtrField<v1::Command>& block) {
  std::vector<ListedCommand> outer;
  int number = 0;
  for (const v1::Command& command : block) {
    outer.push_back({&command, number});
    number += static_cast<int>(ListCommands(command).size());
  }
  return outer;
}

const v1::FileTransfer* FileTransferOf(const v1::Command& command) {
  if (command.has_read_file()) return &command.read_file();
  return command.has_write_file() ? &command.write_file() : nullptr;
}

bool ListsTarget(const v1::Program& program, std::string_view target) {
  return std::find(program.targets().begin(), program.targets().end(), target) !=
         program.targets().end();
}

}  // namespace shunter::module
