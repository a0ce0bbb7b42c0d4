#include "backends/cpu/gemm.h"

#include <algorithm>
#include <type_traits>

#include "backends/cpu/bf16_product.h"
#include "backends/cpu/product.h"
#include "base/status.h"
#include "kernels/cpu/rows.h"

namespace shunter::cpu {
namespace {

constexpr int64_t kLongestSide = 512;
constexpr int64_t kShortestSide = 32;
// Less than this many multiplications take less time than handing them to another thread.
constexpr double kLeastWork = 1 << 18;

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One axis of the result, in parts of equal size but for the last.
struct Cut {
  int64_t extent;
  int64_t side;

  static Cut Into(int64_t extent, int64_t parts) {
    return {extent, std::min(extent, DivideUp(DivideUp(extent, parts), 16) * 16)};
  }
  int64_t parts() const { return DivideUp(extent, side); }
  int64_t SizeOf(int64_t part) const { return std::min(side, extent - part * side); }
};

Activation ToKernel(hal::Activation activation) {
  switch (activation) {
    case hal::Activation::kIdentity:
      break;
    case hal::Activation::kRelu:
      return Activation::kRelu;
    case hal::Activation::kGelu:
      return Activation::kGelu;
    case hal::Activation::kGeluTanh:
      return Activation::kGeluTanh;
  }
  return Activation::kIdentity;
}

template <typename Element>
class TypedGemm final : public TiledGemm {
 public:
  TypedGemm(const hal::Gemm& gemm, Level level, size_t threads)
      : gemm_(gemm),
        level_(level),
        depth_(gemm.a.shape[2]),
        rows_(Cut::Into(gemm.out.shape[1], DivideUp(gemm.out.shape[1], kLongestSide))),
        columns_(Cut::Into(gemm.out.shape[2], DivideUp(gemm.out.shape[2], kLongestSide))) {
    // Large tiles repack their operands least, and several per thread even out the load.
    while (threads > 1 && tiles() < 2 * threads) {
      Cut& longer = rows_.side > columns_.side ? rows_ : columns_;
      const double work =
          static_cast<double>(rows_.side * columns_.side) * static_cast<double>(depth_);
      if (longer.side < 2 * kShortestSide || work < 2 * kLeastWork) break;
      longer = Cut::Into(longer.extent, 2 * longer.parts());
    }
    if constexpr (std::is_same_v<Element, Bf16>) {
      for (const int64_t row : {int64_t{0}, rows_.parts() - 1}) {
        for (const int64_t column : {int64_t{0}, columns_.parts() - 1}) {
          native_.Prepare(ShapeOf(gemm.a, rows_.SizeOf(row), depth_),
                          ShapeOf(gemm.b, depth_, columns_.SizeOf(column)));
        }
      }
    }
  }

  uint64_t tiles() const override { return gemm_.out.shape[0] * rows_.parts() * columns_.parts(); }

  absl::Status Run(uint64_t begin, uint64_t end, Locate locate) const override {
    const auto sums = std::make_unique_for_overwrite<Wide<Element>[]>(rows_.side * columns_.side);
    for (uint64_t tile = begin; tile < end; ++tile) {
      RETURN_IF_ERROR(RunTile(static_cast<int64_t>(tile), locate, sums.get()));
    }
    return absl::OkStatus();
  }

 private:
  static Matrix<Element> ShapeOf(const hal::View& view, int64_t height, int64_t width) {
    return {nullptr, height, width, view.strides[1], view.strides[2]};
  }

  absl::Status RunTile(int64_t tile, Locate locate, Wide<Element>* sums) const {
    const int64_t batch = tile / columns_.parts() / rows_.parts();
    const int64_t row_part = tile / columns_.parts() % rows_.parts();
    const int64_t column_part = tile % columns_.parts();
    const int64_t row = row_part * rows_.side;
    const int64_t column = column_part * columns_.side;
    const int64_t height = rows_.SizeOf(row_part);
    const int64_t width = columns_.SizeOf(column_part);
    const auto first = [&](const hal::View& view) {
      return reinterpret_cast<Element*>(locate(view.range));
    };
    const auto at = [&](const hal::View& view, int64_t i, int64_t j) {
      return first(view) + batch * view.strides[0] + i * view.strides[1] + j * view.strides[2];
    };

    if (depth_ == 0) {
      std::fill_n(sums, height * width, 0);
    } else {
      Matrix<Element> a = ShapeOf(gemm_.a, height, depth_);
      Matrix<Element> b = ShapeOf(gemm_.b, depth_, width);
      a.data = at(gemm_.a, row, 0);
      b.data = at(gemm_.b, 0, column);
      RETURN_IF_ERROR(MultiplyTile(a, b, sums));
    }
    Epilogue<Element> epilogue = {.alpha = gemm_.alpha, .activation = ToKernel(gemm_.activation)};
    if (gemm_.bias) epilogue.bias = first(*gemm_.bias) + column;
    for (int64_t i = 0; i < height; ++i) {
      if (gemm_.addend) epilogue.addend = at(*gemm_.addend, row + i, column);
      Rows<Element>::Finish(level_, sums + i * width, epilogue, at(gemm_.out, row + i, column),
                            width);
    }
    return absl::OkStatus();
  }

  absl::Status MultiplyTile(const Matrix<Element>& a, const Matrix<Element>& b,
                            Wide<Element>* sums) const {
    if constexpr (std::is_same_v<Element, Bf16>) {
      if (native_.Has(a, b)) return native_.Multiply(a, b, sums);
    }
    return Multiply(level_, a, b, sums);
  }

  const hal::Gemm& gemm_;
  const Level level_;
  const int64_t depth_;
  Cut rows_;
  Cut columns_;
  Bf16Products native_{level_};
};

}  // namespace

std::unique_ptr<const TiledGemm> TiledGemm::Create(const hal::Gemm& gemm, Level level,
                                                   size_t threads) {
  switch (gemm.out.type) {
    case DataType::kF16:
      return std::make_unique<TypedGemm<F16>>(gemm, level, threads);
    case DataType::kBf16:
      return std::make_unique<TypedGemm<Bf16>>(gemm, level, threads);
    case DataType::kF64:
      return std::make_unique<TypedGemm<double>>(gemm, level, threads);
    default:
      return std::make_unique<TypedGemm<float>>(gemm, level, threads);
  }
}

}  // namespace shunter::cpu
