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
// program that has no `read`, `if` or `while`.
struct Script {
  static constexpr uint32_t kEnd = UINT32_MAX;

  struct Scratch {
    const v1::Scratch* declared = nullptr;
    // If its contents outlast a stage: which of the call's kept buffers it is.
    std::optional<uint32_t> kept;
  };

  struct Read {
    ListedCommand command;
    // Its place in `names`.
    uint32_t variable = 0;
  };

  // Work that a device can do with no help, and then what the host does before any more.
  struct Stage {
    // With any `require` among them.
    std::vector<ListedCommand> commands;
    std::vector<Read> reads;
    // An `if` or a `while`. The call goes to `next` if there is none or its condition holds.
    std::optional<ListedCommand> test;
    // The test of a `while` comes once before its body, and again at the end of it.
    bool repeats = false;
    uint32_t next = kEnd;
    uint32_t otherwise = kEnd;

    // What it names, as places in `names`. It may list more variables than it needs.
    std::vector<uint32_t> variables;
    std::vector<Scratch> scratch;
  };

  // `program` is one of the entry point's.
  static Script Of(const EntryPoint& entry_point, const v1::Program& program);

  const v1::Program* program = nullptr;
  // The dimensions, and then the variables.
  std::vector<std::string> names;
  std::vector<Stage> stages;
  uint32_t kept_buffers = 0;
};

// Whether it is, or has, a `read`, an `if` or a `while`.
bool IsHostStep(const v1::Command& command);
bool HasHostSteps(const v1::Program& program);

bool HasLoop(const v1::Program& program);

// The element that an `if` or a `while` tests.
const v1::View& ConditionOf(const v1::Command& command);

}  // namespace shunter::module
