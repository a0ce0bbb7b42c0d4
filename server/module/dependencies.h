// Which of a plan's commands must wait for which.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/hal/plan.h"

namespace shunter::module {

struct Access {
  // Points into the command.
  hal::Range* range = nullptr;
  bool written = false;
};

std::vector<Access> AccessesOf(hal::Command& command);

// Every this many commands there is one that comes after all earlier ones and before all later
// ones. That keeps the work, and the number of edges, linear in the number of commands.
inline constexpr size_t kDependencyWindow = 1024;

// Sets each command's `after`, in rising order, from the bytes that it shares with earlier ones.
void FindDependencies(std::span<hal::Command> commands);

}  // namespace shunter::module
