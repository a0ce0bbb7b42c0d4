// The parts of a manifest's command that name buffers, whatever its operation.
#pragma once

#include <string>
#include <vector>

#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// Exactly one of `range` and `view` is set. Both point into the command.
struct Operand {
  // The field's name, such as "bias", or "argument 2".
  std::string role;
  const v1::Range* range = nullptr;
  const v1::View* view = nullptr;
  bool written = false;

  const std::string& buffer() const { return range != nullptr ? range->buffer() : view->buffer(); }
};

// A required operand that the command lacks is listed too, with no buffer.
std::vector<Operand> OperandsOf(const v1::Command& command);

struct ListedCommand {
  // The command's label, or else its number and operation, such as "command 3 (gemm)".
  std::string Label() const;

  const v1::Command* command = nullptr;
  int number = 0;
};

// At any depth, numbered in the order in which they are written.
std::vector<ListedCommand> ListCommands(const v1::Program& program);
// The command itself, and those within it.
std::vector<ListedCommand> ListCommands(const v1::Command& command);

// Leaves out the commands within others, and their numbers.
std::vector<ListedCommand> ListOuterCommands(
    const google::protobuf::RepeatedPtrField<v1::Command>& block);

// Null unless it reads or writes a file.
const v1::FileTransfer* FileTransferOf(const v1::Command& command);

bool ListsTarget(const v1::Program& program, std::string_view target);

}  // namespace shunter::module
