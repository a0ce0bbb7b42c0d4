// A program, cut into stages at the places where the host has to look at a value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/module/entry_point.h"
#include "server/module/operands.h"

namespace shunter::module {

// It depends on no shape, and points into the Module. A call starts at stage 0, which is all of a
// program that has no host step.
struct Script {
  static constexpr uint32_t kEnd = UINT32_MAX;

  struct Scratch {
    const v1::Scratch* declared = nullptr;
    // If its contents outlast a stage: which of the call's kept buffers it is.
    std::optional<uint32_t> kept;
  };

  struct Read {
    // A `read`, or an indirect dispatch that the device cannot do by itself.
    ListedCommand command;
    // Its place in `names`.
    uint32_t variable = 0;
    // Which of that dispatch's counts it is.
    int axis = 0;
  };

  // Work that a device can do with no help, and then what the host does before any more.
  struct Stage {
    // With any `require` among them.
    std::vector<ListedCommand> commands;
    // If the first command is such a dispatch: the first of the variables that hold its grid.
    std::optional<uint32_t> grid;
    std::vector<Read> reads;
    // A host call or a file transfer. It rules out reads, and a test too if it writes a buffer.
    std::optional<ListedCommand> action;
    // An `if` or a `while`. The call goes to `next` if there is none or its condition holds.
    std::optional<ListedCommand> test;
    // The test of a `while` comes once before its body, and again at the end of it.
    bool repeats = false;
    uint32_t next = kEnd;
    uint32_t otherwise = kEnd;

    // What it names, as places in `names`. It may list more variables than it needs.
    std::vector<uint32_t> variables;
    std::vector<Scratch> scratch;

    // Itself, and then the stages that can follow with only tests between, as far as a hal::Flow
    // holds them. Empty unless it has a test which leads to one.
    std::vector<uint32_t> reach;
    std::vector<uint32_t> reach_variables;
  };

  // `program` is one of the entry point's.
  static Script Of(const EntryPoint& entry_point, const v1::Program& program,
                   bool dispatches_indirectly = false);

  const v1::Program* program = nullptr;
  // The dimensions, and then the variables.
  std::vector<std::string> names;
  std::vector<Stage> stages;
  uint32_t kept_buffers = 0;
};

// The kind of the first command that needs the host, such as "a host call", or null if none does.
// An indirect dispatch is one unless the device does it.
const char* NameHostStep(const google::protobuf::RepeatedPtrField<v1::Command>& commands,
                         bool dispatches_indirectly = false);
// On some device.
bool HasHostSteps(const v1::Program& program);

bool HasLoop(const v1::Program& program);

// The element that an `if` or a `while` tests.
const v1::View& ConditionOf(const v1::Command& command);

}  // namespace shunter::module
