// Every way of running a gemm, a convolution or an attention matches f64.

#include <cmath>

#include "backends/cuda/operands.h"
#include "gmock/gmock.h"
#include "tests/gpu/backend/candidates.h"

namespace shunter::cuda {
namespace {

using hal::Activation;
using testing::Contains;
using testing::StartsWith;
using enum DataType;

constexpr std::array kFloats = {kF16, kBf16, kF32, kF64};

struct Epilogue {
  bool bias = false;
  bool addend = false;
  Activation activation = Activation::kIdentity;
};

constexpr Epilogue kResidual = {true, true, Activation::kRelu};

// `terms` are summed into each result, whose `channels` each have a bias.
Trial Product(DataType type, const Layout& left, const Layout& right, const Layout& out,
              int64_t terms, int64_t channels, const Epilogue& epilogue) {
  Trial trial;
  trial.operands[kLeft] = RandomTensor(type, left, 1, 1);
  trial.operands[kRight] = RandomTensor(type, right, 1 / std::sqrt(terms + 1), 2);
  if (epilogue.addend) trial.operands[kExtra] = RandomTensor(type, out, 1, 3);
  if (epilogue.bias) trial.operands[kBias] = RandomTensor(type, {{channels}}, 1, 4);
  trial.operands[kOut] = RandomTensor(type, out, 1, 5);
  return trial;
}

struct GemmCase {
  DataType type = kF16;
  int64_t batch = 1, m = 0, n = 0, k = 0;
  Epilogue epilogue;
  double alpha = 1;
  int64_t gap = 0, offset = 0;
  Shape a_order = {0, 1, 2}, b_order = {0, 2, 1};

  Trial Make() const {
    Trial trial =
        Product(type, {{batch, m, k}, a_order, gap, offset}, {{batch, k, n}, b_order, gap, offset},
                {{batch, m, n}, {}, gap, offset}, k, n, epilogue);
    trial.command.operation = hal::Gemm{.alpha = alpha, .activation = epilogue.activation};
    return trial;
  }
};

// Once for the whole card, which gets the split kernel, and once for a card so small that the
// persistent one takes many tiles.
void CheckOwnProducts(const Trial& trial) {
  const auto split = CheckCandidates(trial);
  const auto persistent = CheckCandidates(trial, 3);
  if (!IsHopper()) return;
  EXPECT_THAT(split, Contains(StartsWith("split")));
  EXPECT_THAT(persistent, Contains(StartsWith("persistent")));
}

TEST(Gemm, RaggedTilesWithEveryOperand) {
  CheckOwnProducts(GemmCase{
      .m = 531, .n = 328, .k = 1096, .epilogue = kResidual, .alpha = 0.5, .gap = 8, .offset = 16}
                       .Make());
}

TEST(Gemm, OneStepWithNoEpilogue) {
  CheckOwnProducts(GemmCase{.m = 700, .n = 264, .k = 24}.Make());
}

TEST(Gemm, ExactGelu) {
  CheckOwnProducts(
      GemmCase{.m = 300, .n = 256, .k = 768, .epilogue = {true, false, Activation::kGelu}}.Make());
}

TEST(Gemm, Bf16InPlaceWithNoWeight) {
  Trial trial = GemmCase{.type = kBf16,
                         .m = 260,
                         .n = 200,
                         .k = 320,
                         .epilogue = {false, true, Activation::kGeluTanh}}
                    .Make();
  trial.in_place = true;
  trial.constant = false;
  CheckOwnProducts(trial);
}

TEST(Gemm, OneRow) {
  CheckCandidates(GemmCase{.m = 1, .n = 1000, .k = 2048, .epilogue = {true}}.Make());
  CheckCandidates(GemmCase{.m = 1, .n = 8, .k = 8}.Make());
}

TEST(Gemm, UnalignedTransposedAndBatched) {
  for (DataType type : kFloats) {
    CheckCandidates(GemmCase{.type = type,
                             .batch = 3,
                             .m = 37,
                             .n = 51,
                             .k = 67,
                             .epilogue = {true, true, Activation::kGelu},
                             .alpha = -2,
                             .gap = 1,
                             .offset = 3,
                             .a_order = {0, 2, 1},
                             .b_order = {0, 1, 2}}
                        .Make());
    CheckCandidates(GemmCase{.type = type,
                             .batch = 2,
                             .m = 64,
                             .n = 48,
                             .k = 32,
                             .epilogue = {true, true, Activation::kGeluTanh}}
                        .Make());
  }
}

TEST(Gemm, NoTermsLeavesTheEpilogue) {
  CheckCandidates(GemmCase{.m = 5, .n = 16, .k = 0, .epilogue = kResidual}.Make());
}

struct ConvolutionCase {
  DataType type = kF16;
  // Batch, channels and then the spatial axes.
  Shape input;
  int64_t filters = 0;
  Shape window, stride = {1, 1}, padding = {0, 0}, dilation = {1, 1};
  int64_t groups = 1;
  Epilogue epilogue = kResidual;
  bool channels_last = true;
  int64_t gap = 0;

  Trial Make() const {
    Shape filter = {filters, input[1] / groups};
    Shape out = {input[0], filters};
    Shape order = {0};
    int64_t terms = filter[1];
    for (size_t axis = 0; axis < window.size(); ++axis) {
      const int64_t reach = dilation[axis] * (window[axis] - 1) + 1;
      filter.push_back(window[axis]);
      out.push_back((input[2 + axis] + 2 * padding[axis] - reach) / stride[axis] + 1);
      order.push_back(2 + axis);
      terms *= window[axis];
    }
    order.insert(channels_last ? order.end() : order.begin() + 1, 1);
    Trial trial = Product(type, {input, order, gap}, {filter, order}, {out, order, gap}, terms,
                          filters, epilogue);
    trial.command.operation = hal::Convolution{.stride = stride,
                                               .padding = padding,
                                               .dilation = dilation,
                                               .groups = groups,
                                               .activation = epilogue.activation};
    return trial;
  }
};

TEST(Convolution, PaddedWindow) {
  CheckOwnProducts(ConvolutionCase{
      .input = {3, 128, 14, 13}, .filters = 136, .window = {3, 3}, .padding = {1, 1}}
                       .Make());
}

TEST(Convolution, UnevenStrideDilationAndChannels) {
  CheckOwnProducts(ConvolutionCase{.input = {2, 72, 29, 31},
                                   .filters = 72,
                                   .window = {3, 2},
                                   .stride = {2, 3},
                                   .padding = {2, 1},
                                   .dilation = {2, 3},
                                   .gap = 8}
                       .Make());
}

TEST(Convolution, OnePixelWindow) {
  CheckOwnProducts(
      ConvolutionCase{.input = {2, 64, 15, 15}, .filters = 128, .window = {1, 1}}.Make());
  CheckOwnProducts(
      ConvolutionCase{.input = {5, 64, 15, 14}, .filters = 128, .window = {1, 1}, .stride = {2, 2}}
          .Make());
}

TEST(Convolution, FewChannels) {
  CheckOwnProducts(
      ConvolutionCase{.input = {2, 16, 23, 21}, .filters = 64, .window = {4, 4}}.Make());
  CheckOwnProducts(
      ConvolutionCase{.input = {9, 8, 96, 112}, .filters = 40, .window = {16, 16}, .stride = {8, 8}}
          .Make());
}

TEST(Convolution, ImageOfOnePixel) {
  CheckCandidates(
      ConvolutionCase{.input = {1, 16, 1, 1}, .filters = 16, .window = {3, 3}, .padding = {1, 1}}
          .Make());
}

TEST(Convolution, GroupedAndPlanarInEveryType) {
  for (DataType type : kFloats) {
    CheckCandidates(ConvolutionCase{.type = type,
                                    .input = {2, 6, 9, 11},
                                    .filters = 9,
                                    .window = {3, 3},
                                    .padding = {1, 0},
                                    .groups = 3,
                                    .epilogue = {true, false, Activation::kGelu},
                                    .channels_last = false}
                        .Make());
    CheckCandidates(ConvolutionCase{.type = type,
                                    .input = {2, 16, 8, 8},
                                    .filters = 16,
                                    .window = {3, 3},
                                    .padding = {1, 1},
                                    .groups = 16}
                        .Make());
  }
}

TEST(Convolution, ThreeAxes) {
  for (DataType type : {kF16, kF32}) {
    CheckCandidates(ConvolutionCase{.type = type,
                                    .input = {2, 8, 5, 6, 7},
                                    .filters = 16,
                                    .window = {2, 3, 3},
                                    .stride = {1, 2, 1},
                                    .padding = {0, 1, 1},
                                    .dilation = {1, 1, 2}}
                        .Make());
  }
}

struct AttentionCase {
  DataType type = kF16;
  int64_t heads = 4, key_heads = 4, queries = 0, keys = 0, depth = 64, value_depth = 64;
  bool causal = false;
  // With a bias, this many keys at the end of the second sequence are hidden.
  std::optional<int64_t> hidden;
  int64_t bias_gap = 0;

  Trial Make() const {
    const Shape order = {0, 2, 1, 3};
    Trial trial = {.constant = false};
    trial.operands[kLeft] = RandomTensor(type, {{2, heads, queries, depth}, order}, 1, 1);
    trial.operands[kRight] = RandomTensor(type, {{2, key_heads, keys, depth}, order}, 1, 2);
    trial.operands[kExtra] = RandomTensor(type, {{2, key_heads, keys, value_depth}}, 1, 3);
    trial.operands[kOut] = RandomTensor(type, {{2, heads, queries, value_depth}, order}, 1, 4);
    if (hidden) {
      HostTensor& bias =
          trial.operands[kBias].emplace(RandomTensor(type, {{2, 1, 1, keys}, {}, bias_gap}, 1, 5));
      bias.view.strides[1] = bias.view.strides[2] = 0;
      for (int64_t key = keys - *hidden; key < keys; ++key) {
        bias.Set(bias.view.strides[0] + key, -INFINITY);
      }
    }
    trial.command.operation = hal::Attention{.scale = 1 / std::sqrt(depth), .causal = causal};
    return trial;
  }
};

TEST(Attention, PlainHasBothFusedKernels) {
  const auto families = CheckCandidates(AttentionCase{.queries = 197, .keys = 197}.Make());
  if (!IsHopper()) return;
  EXPECT_TRUE(families.contains("tiled"));
  EXPECT_TRUE(families.contains("cudnn") || std::getenv("SHUNTER_TEST_NO_LIBRARIES"));
}

TEST(Attention, CausalWithSharedKeys) {
  CheckCandidates(AttentionCase{.type = kBf16,
                                .key_heads = 2,
                                .queries = 150,
                                .keys = 150,
                                .depth = 128,
                                .value_depth = 128,
                                .causal = true}
                      .Make());
  CheckCandidates(AttentionCase{.queries = 70, .keys = 133, .causal = true}.Make());
}

TEST(Attention, PaddingMask) {
  CheckCandidates(AttentionCase{.queries = 128, .keys = 128, .hidden = 70}.Make());
  CheckCandidates(AttentionCase{
      .queries = 37, .keys = 37, .depth = 32, .value_depth = 32, .hidden = 9, .bias_gap = 3}
                      .Make());
}

TEST(Attention, QueryThatSeesNothingGivesZeros) {
  CheckCandidates(AttentionCase{.queries = 16, .keys = 16, .hidden = 16}.Make());
}

TEST(Attention, OneQueryAndUnequalDepths) {
  CheckCandidates(AttentionCase{.queries = 1, .keys = 1}.Make());
  CheckCandidates(AttentionCase{.queries = 1, .keys = 300, .depth = 40, .value_depth = 72}.Make());
}

TEST(Attention, OddDepthInEveryType) {
  for (DataType type : kFloats) {
    CheckCandidates(AttentionCase{.type = type,
                                  .queries = 9,
                                  .keys = 45,
                                  .depth = 7,
                                  .value_depth = 131,
                                  .causal = true,
                                  .hidden = 40}
                        .Make());
  }
}

}  // namespace
}  // namespace shunter::cuda
