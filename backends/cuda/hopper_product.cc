#include "backends/cuda/hopper_product.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/tensor_map.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

// As in product.cuh.
constexpr uint32_t kGroupRows = 64;
constexpr uint32_t kWarpRows = 16;
constexpr uint32_t kMostStages = 11;
constexpr uint32_t kHeaderBytes = 3072;
constexpr uint32_t kStripBytes = 2048;

struct Sweep {
  int32_t positions, window, stride, padding, dilation;
};

struct Product {
  CUtensorMap a, b, addend_map, out_map;
  CUdeviceptr bias, addend, out;
  int64_t addend_stride, out_stride;
  int32_t rows, columns, channels, steps, gathers;
  Sweep x, y;
  int32_t stages, b_is_constant;
  float alpha;
};

// Keeps the kernels' 32-bit arithmetic from overflowing.
constexpr int64_t kLongestAxis = int64_t{1} << 28;
constexpr uint64_t kMostTiles = uint64_t{1} << 30;
// What the driver keeps of each block's shared memory.
constexpr uint32_t kReservedBytes = 1024;

// What a kernel is compiled for.
struct Tile {
  uint32_t groups = 1;
  uint32_t columns = 0;
  // How many blocks are to fit on a multiprocessor.
  uint32_t resident = 2;

  uint32_t rows() const { return groups * kGroupRows; }
  uint32_t stage_bytes() const { return (rows() + columns) * kBoxColumns * 2; }
};

constexpr std::array<uint32_t, 6> kSplitColumns = {16, 32, 48, 64, 96, 128};
constexpr std::array<uint32_t, 6> kSplits = {1, 2, 3, 4, 6, 8};
constexpr size_t kSplitsTimed = 3;
constexpr std::array<Tile, 10> kPersistentTiles = {{{1, 64, 2},
                                                    {1, 128, 2},
                                                    {2, 64, 1},
                                                    {2, 64, 2},
                                                    {2, 128, 1},
                                                    {2, 128, 2},
                                                    {2, 192, 1},
                                                    {2, 256, 1},
                                                    {4, 64, 1},
                                                    {4, 128, 1}}};

Rows RowsOf(const Tensor& matrix) { return {matrix.shape[1], matrix.shape[2], matrix.strides[1]}; }

// The call, with the sizes that the kernels go by.
struct Geometry : ProductCall {
  int64_t rows() const { return operands[kOut].shape[1]; }
  int64_t columns() const { return operands[kOut].shape[2]; }
  int64_t channels() const { return operands[kRight].shape[1]; }
  int64_t runs() const { return window ? filter()[2] * filter()[3] : 1; }
  uint64_t steps() const { return runs() * DivideUp(channels(), kBoxColumns); }
  const Shape& filter() const { return operands[kRight].shape; }
  Rows b() const {
    return {columns(), runs() * channels(), operands[kRight].strides[window ? 0 : 2]};
  }
  uint64_t Tiles(const Tile& tile) const {
    return DivideUp(rows(), tile.rows()) * DivideUp(columns(), tile.columns);
  }

  Sweep SweepAlong(size_t axis) const {
    const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
    const int64_t travel = operands[kLeft].shape[2 + axis] + 2 * window->padding[axis] -
                           (filter()[2 + axis] - 1) * window->dilation[axis] - 1;
    return {narrow(travel / window->stride[axis] + 1), narrow(filter()[2 + axis]),
            narrow(window->stride[axis]), narrow(window->padding[axis]),
            narrow(window->dilation[axis])};
  }
};

bool HasVectorRows(const Tensor& tensor, size_t inner) {
  return tensor.strides[inner] == 1 && tensor.shape[inner] * 2 % kVectorBytes == 0 &&
         tensor.RowAlignment() == kVectorBytes && std::ranges::max(tensor.shape) < kLongestAxis;
}

bool Suits(const Card& card, const Geometry& call) {
  const Operands& operands = call.operands;
  if (card.architecture != 90 || !operands.is_16_bit()) return false;
  for (Slot slot : {kLeft, kRight, kExtra, kBias, kOut}) {
    if (!operands.has(slot)) continue;
    const Tensor& tensor = operands[slot];
    const bool is_image = call.window && slot <= kRight;
    if (!HasVectorRows(tensor, is_image || slot == kRight ? 1 : 2)) return false;
    if (!is_image && tensor.shape[0] != 1) return false;
    // Rows that repeat are left to the libraries.
    for (size_t axis = 0; axis < tensor.shape.size() && slot != kBias; ++axis) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) return false;
    }
  }
  if (!call.window) return true;
  const Tensor& filter = operands[kRight];
  return CanMapWindows(filter.shape, *call.window) && call.b().length < kLongestAxis &&
         operands[kLeft].shape[1] == call.channels() && filter.strides[3] == call.channels() &&
         filter.strides[2] == filter.shape[3] * call.channels();
}

// With few channels most of each step would be zeros. If each row of the window is one dense run
// of the image, it is taken as a single pixel with that many more channels.
void MergeWindowRows(Geometry& call) {
  Tensor& image = call.operands[kLeft];
  Tensor& filter = call.operands[kRight];
  if (call.channels() % kBoxColumns == 0 || call.window->padding[1] != 0 ||
      call.window->dilation[1] != 1 || image.strides[3] != call.channels()) {
    return;
  }
  const int64_t width = std::exchange(filter.shape[3], 1);
  image.shape[1] = filter.shape[1] *= width;
  image.shape[3] -= width - 1;
}

class ProductKernel final : public Operator {
 public:
  ProductKernel(const Geometry& call, const Tile& tile, uint32_t stages, const Function& function,
                const Extent& grid)
      : call_(call), tile_(tile), function_(function), grid_(grid) {
    function_.block = {128 * tile.groups + 32, 1, 1};
    function_.shared_bytes += kHeaderBytes + stages * tile.stage_bytes();
    product_.rows = call.rows();
    product_.columns = call.columns();
    product_.channels = call.channels();
    product_.steps = call.steps();
    product_.stages = stages;
    product_.b_is_constant = call.operands[kRight].constant;
    product_.alpha = call.alpha;
    product_.out_stride = call.operands[kOut].strides[1];
    if (call.operands.has(kExtra)) product_.addend_stride = call.operands[kExtra].strides[1];
    if (!call.window) return;
    product_.gathers = 1;
    product_.y = call.SweepAlong(0);
    product_.x = call.SweepAlong(1);
  }

  absl::Status Launch(std::span<const CUdeviceptr> addresses, CUdeviceptr /*workspace*/,
                      const Target& target) const override {
    const Operands& operands = call_.operands;
    Product product = product_;
    RETURN_IF_ERROR(
        call_.window ? MapWindows(product.a, addresses[kLeft], operands[kLeft], call_.filter(),
                                  *call_.window, tile_.rows())
                     : MapRows(product.a, addresses[kLeft], RowsOf(operands[kLeft]), tile_.rows()));
    RETURN_IF_ERROR(MapRows(product.b, addresses[kRight], call_.b(), tile_.columns));
    product.out = addresses[kOut];
    RETURN_IF_ERROR(MapRows(product.out_map, product.out, RowsOf(operands[kOut]), kWarpRows));
    if (operands.has(kBias)) product.bias = addresses[kBias];
    if (operands.has(kExtra)) {
      product.addend = addresses[kExtra];
      RETURN_IF_ERROR(
          MapRows(product.addend_map, product.addend, RowsOf(operands[kExtra]), tile_.rows()));
    }
    return function_.Call(grid_, target, product);
  }

 private:
  Product product_ = {};
  Geometry call_;
  Tile tile_;
  Function function_;
  Extent grid_;
};

absl::StatusOr<Function> Compile(Toolbox& toolbox, const char* name, const Geometry& call,
                                 const Tile& tile) {
  return toolbox.jit.Get(name, call.operands.type(),
                         {{"GROUPS", tile.groups},
                          {"TILE_COLUMNS", tile.columns},
                          {"RESIDENT", tile.resident},
                          {"ACTIVATION", static_cast<int>(call.operands.activation)}});
}

uint32_t StagesThatFit(const Card& card, const Tile& tile, uint32_t other_bytes) {
  const uint32_t room = (card.shared_bytes + kReservedBytes) / tile.resident - kReservedBytes;
  return std::min((room - kHeaderBytes - other_bytes) / tile.stage_bytes(), kMostStages);
}

// The most promising numbers of blocks to share each tile among.
std::vector<uint32_t> SplitsFor(const Card& card, const Geometry& call, const Tile& tile) {
  const uint64_t tiles = call.Tiles(tile);
  std::vector<uint32_t> splits;
  for (uint32_t split : kSplits) {
    if (tiles * split > tile.resident * card.multiprocessors) break;
    if (split == 1 || (split <= tile.columns / 8 && 2 * split <= call.steps())) {
      splits.push_back(split);
    }
  }
  // In rows that the busiest multiprocessor loads.
  std::ranges::stable_sort(splits, {}, [&](uint32_t split) {
    const uint64_t loads = DivideUp(call.steps(), split) * (tile.rows() + tile.columns);
    const uint64_t exchange = split > 1 ? 128 + 2 * tile.columns : 0;
    return DivideUp(tiles * split, card.multiprocessors) * (loads + exchange);
  });
  splits.resize(std::min(splits.size(), kSplitsTimed));
  return splits;
}

// Two blocks fit on a multiprocessor, so the next kernel's can wait beside this one's.
Candidates BuildSplit(Toolbox& toolbox, const Geometry& call, const Tile& tile) {
  ASSIGN_OR_RETURN(Function function, Compile(toolbox, "product_split", call, tile));
  std::vector<Candidate> candidates;
  for (uint32_t split : SplitsFor(toolbox.card, call, tile)) {
    function.cluster = {split, 1, 1};
    function.shared_bytes = split > 1 ? RoundUp(tile.columns / 8, split) * kStripBytes : 0;
    const uint32_t stages = std::min<uint64_t>(
        StagesThatFit(toolbox.card, tile, function.shared_bytes), DivideUp(call.steps(), split));
    const Extent grid = {split, static_cast<uint32_t>(DivideUp(call.columns(), tile.columns)),
                         static_cast<uint32_t>(DivideUp(call.rows(), tile.rows()))};
    candidates.push_back(
        {absl::StrCat(split), std::make_shared<ProductKernel>(call, tile, stages, function, grid)});
  }
  return candidates;
}

Candidates BuildPersistent(Toolbox& toolbox, const Geometry& call, const Tile& tile) {
  ASSIGN_OR_RETURN(const Function function, Compile(toolbox, "product_persistent", call, tile));
  const uint32_t blocks =
      std::min<uint64_t>(call.Tiles(tile), tile.resident * toolbox.card.multiprocessors);
  const uint32_t stages = StagesThatFit(toolbox.card, tile, 0);
  return std::vector<Candidate>{{"only", std::make_shared<ProductKernel>(
                                             call, tile, stages, function, Extent{blocks, 1, 1})}};
}

}  // namespace

void AddHopperProducts(Toolbox& toolbox, ProductCall product, std::vector<Family>& families) {
  Geometry call = {std::move(product)};
  const Card& card = toolbox.card;
  if (!Suits(card, call)) return;
  if (call.window) MergeWindowRows(call);

  // Each tile is a family of its own, so that they are compiled in parallel.
  const auto add = [&](const std::string& name, const Tile& tile, auto build) {
    families.push_back({name, 0, [&toolbox, call, tile, build](const std::string& /*wanted*/) {
                          return build(toolbox, call, tile);
                        }});
  };
  for (uint32_t columns : kSplitColumns) {
    const Tile tile = {.columns = columns};
    if (columns >= call.columns() + 16 || SplitsFor(card, call, tile).empty()) continue;
    add(absl::StrCat("split_", columns), tile, BuildSplit);
  }
  for (const Tile& tile : kPersistentTiles) {
    const uint64_t tiles = call.Tiles(tile);
    // Two blocks to a multiprocessor pay only with more tiles than multiprocessors.
    const uint64_t fewest = tile.resident == 1 ? card.multiprocessors / 3 : card.multiprocessors;
    if (tile.columns >= call.columns() + 64 || tiles < fewest || tiles > kMostTiles) continue;
    add(absl::StrCat("persistent_", tile.rows(), "x", tile.columns, "x", tile.resident), tile,
        BuildPersistent);
  }
}

}  // namespace shunter::cuda
