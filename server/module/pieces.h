// A stage taken apart for the debug modes, so that the host sees each command end.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/hal/plan.h"

namespace shunter::module {

struct Piece {
  // It has one command. The stage's scratch has become a last binding, so that it outlasts this.
  hal::Plan plan;
  // The floating-point tensors that the command writes. They lie in bindings.
  std::vector<hal::View> watched;
};

// Of a plan's buffers, by index. Any may be unspecified.
struct BufferTypes {
  std::vector<DataType> bindings;
  std::vector<DataType> scratch;
};

// For each of a command's accesses: its type, if it is written and that is known.
using WrittenTypes = std::vector<DataType>;

// For a plan whose scratch is not yet placed. Zeroes floating-point scratch before its first use,
// since what was there before could look like a NaN. Returns an item for each command.
std::vector<WrittenTypes> PrepareToWatch(const BufferTypes& types,
                                         std::span<const uint64_t> scratch_sizes, hal::Plan& plan);

// For a plan whose scratch is placed. It takes the commands. `written` may be empty.
std::vector<Piece> TakeApart(hal::Plan& plan, std::span<const WrittenTypes> written);

}  // namespace shunter::module
