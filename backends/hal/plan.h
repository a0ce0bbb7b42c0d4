// An entry point at one shape: commands whose every size and offset is a number.
//
// The planner has checked a Plan before a backend sees it: ranges lie within their buffers, shapes
// and strides obey the module format's rules, and no command has an empty grid or an empty result.
// A gemm may have k = 0. Backends translate; they refuse only what their device cannot do.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/data_type.h"

namespace shunter::hal {

struct Range {
  enum class Space { kBinding, kWeight, kScratch, kTile };

  Space space = Space::kScratch;
  // Which binding (inputs, then outputs) or which weight. Scratch is one block, so 0.
  uint32_t index = 0;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// `range` runs from the first element to the end of the last. Strides count elements.
struct View {
  Range range;
  DataType type = DataType::kUnspecified;
  Shape shape;
  Shape strides;
};

struct BufferArgument {
  Range range;
  bool written = false;
  // Unless it is 0, workgroup i touches only the ith piece of this size.
  uint64_t tile = 0;
};

using Argument = std::variant<BufferArgument, int32_t, int64_t, float, double, std::nullptr_t>;

struct Dispatch {
  // An index into Resources::kernels.
  uint32_t kernel = 0;
  std::array<uint32_t, 3> grid = {1, 1, 1};
  std::vector<Argument> arguments;
  // Makes it indirect: one aligned int32_t for each of the grid's first one, two or three axes. The
  // device clamps each to lie from 0 to the grid's, and leaves these bytes as they are. Only a
  // device that dispatches indirectly gets any, and never in a TileChain.
  std::optional<Range> counts;
};

struct Copy {
  Range from;
  Range to;
};

struct Fill {
  Range to;
  uint8_t byte = 0;
};

enum class Activation { kIdentity, kRelu, kGelu, kGeluTanh };

// The library calls mean what they do in the module format, with defaults filled in. The planner
// gives a gemm's matrices rank 3, and gives an axis of extent 1 whatever stride it was declared
// with.
struct Gemm {
  View a;
  View b;
  View out;
  std::optional<View> bias;
  std::optional<View> addend;
  double alpha = 1;
  Activation activation = Activation::kIdentity;
};

struct Convolution {
  View input;
  View filter;
  View out;
  std::optional<View> bias;
  std::optional<View> addend;
  Shape stride;
  Shape padding;
  Shape dilation;
  int64_t groups = 1;
  Activation activation = Activation::kIdentity;
};

struct Attention {
  View query;
  View key;
  View value;
  View out;
  std::optional<View> bias;
  double scale = 1;
  bool causal = false;
};

struct Command {
  // Names the command in errors. Never empty.
  std::string label;
  std::variant<Dispatch, Copy, Fill, Gemm, Convolution, Attention> operation;
  // The earlier commands that must finish first, less those that another of them implies. Running
  // all commands in order always satisfies this.
  std::vector<uint32_t> after;
};

// Consecutive dispatches with one grid, in which a workgroup needs only those of its own number to
// have run. Only a device that chains tiles gets any.
//
// Ranges in Space::kTile belong to these. Of such a range only the running workgroup's piece
// exists, in `tile_scratch_size` bytes of that workgroup's own. The piece starts at the range's
// offset, and may be moved to anywhere in the same block of kAlignment bytes.
struct TileChain {
  // Places among the commands, from `begin` up to `end`.
  uint32_t begin = 0;
  uint32_t end = 0;
  uint64_t tile_scratch_size = 0;
};

struct Plan {
  struct Binding {
    uint64_t size = 0;
    // The address is a multiple of this.
    uint32_t alignment = 1;
    bool written = false;
  };

  // "module/entry point", for errors.
  std::string label;
  // A written binding overlaps no other.
  std::vector<Binding> bindings;
  uint64_t scratch_size = 0;
  std::vector<Command> commands;
  // In order.
  std::vector<TileChain> chains;
};

}  // namespace shunter::hal
