#include "backends/cpu/gemm.h"

#include <cmath>
#include <filesystem>
#include <numbers>
#include <random>

#include "kernels/cpu/rows.h"
#include "tests/unit/cpu/driver.h"

namespace shunter::cpu {
namespace {

double Activate(hal::Activation activation, double x) {
  switch (activation) {
    case hal::Activation::kRelu:
      return std::max(x, 0.0);
    case hal::Activation::kGelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
    case hal::Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    default:
      return x;
  }
}

template <typename Element>
struct Traits;
template <>
struct Traits<F16> {
  static constexpr DataType kType = DataType::kF16;
  static constexpr double kTolerance = 1e-3;
};
template <>
struct Traits<Bf16> {
  static constexpr DataType kType = DataType::kBf16;
  static constexpr double kTolerance = 8e-3;
};
template <>
struct Traits<float> {
  static constexpr DataType kType = DataType::kF32;
  static constexpr double kTolerance = 1e-4;
};
template <>
struct Traits<double> {
  static constexpr DataType kType = DataType::kF64;
  static constexpr double kTolerance = 1e-12;
};

// A gemm with random layouts, options and contents. Each view fills a binding exactly, so that a
// sanitizer sees any overrun.
template <typename Element>
class Problem {
 public:
  Problem(std::mt19937& random, int64_t batch, int64_t m, int64_t n, int64_t k) : random_(random) {
    gemm_.a = AddMatrix({batch, m, k}, OneIn(2), true);
    gemm_.b = AddMatrix({batch, k, n}, OneIn(2), true);
    gemm_.out = AddMatrix({batch, m, n}, false, false);
    if (OneIn(2)) gemm_.bias = Add({n}, {1});
    if (OneIn(2)) gemm_.addend = OneIn(2) ? gemm_.out : AddMatrix({batch, m, n}, false, true);
    gemm_.alpha = OneIn(2) ? 1 : -0.375;
    gemm_.activation = static_cast<hal::Activation>(random() % 4);
    for (const Element value : buffers_[2]) expected_.push_back(Widen(value));
    for (int64_t p = 0; p < batch; ++p) {
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t j = 0; j < n; ++j) expected_[IndexOf(gemm_.out, p, i, j)] = Reference(p, i, j);
      }
    }
  }

  absl::Status RunTiles(Level level, size_t threads) {
    const auto tiled = TiledGemm::Create(gemm_, level, threads);
    return tiled->Run(0, tiled->tiles(), [&](const hal::Range& range) {
      return reinterpret_cast<std::byte*>(buffers_[range.index].data());
    });
  }

  absl::Status RunOn(Driver& driver) {
    std::vector<hal::Span> bindings;
    bindings.reserve(buffers_.size());
    for (std::vector<Element>& buffer : buffers_) bindings.push_back(driver.Import(buffer));
    return driver.Run(driver.Prepare({{"gemm", gemm_}}), bindings);
  }

  // The gaps between the rows of `out` must be as they were.
  testing::AssertionResult Matches() const {
    for (size_t i = 0; i < expected_.size(); ++i) {
      const double actual = Widen(buffers_[2][i]);
      if (std::abs(actual - expected_[i]) <=
          Traits<Element>::kTolerance * (1 + std::abs(expected_[i])))
        continue;
      return testing::AssertionFailure()
             << "element " << i << " is " << actual << ", expected " << expected_[i] << "; a is "
             << testing::PrintToString(std::pair(gemm_.a.shape, gemm_.a.strides)) << " and b is "
             << testing::PrintToString(std::pair(gemm_.b.shape, gemm_.b.strides));
    }
    return testing::AssertionSuccess();
  }

 private:
  bool OneIn(int n) { return random_() % n == 0; }

  hal::View AddMatrix(const Shape& shape, bool transposed, bool may_repeat) {
    const int64_t length = shape[transposed ? 1 : 2];
    const int64_t lines = shape[transposed ? 2 : 1];
    int64_t line_stride = length + (OneIn(2) ? 0 : 3);
    if (may_repeat && OneIn(8)) line_stride = OneIn(2) ? 0 : 1;
    const int64_t batch_stride = may_repeat && OneIn(3) ? 0 : lines * line_stride;
    return Add(shape, {batch_stride, transposed ? 1 : line_stride, transposed ? line_stride : 1});
  }

  hal::View Add(const Shape& shape, const Shape& strides) {
    int64_t count = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) count += (shape[axis] - 1) * strides[axis];
    if (std::ranges::count(shape, 0) != 0) count = 0;
    std::uniform_real_distribution<Wide<Element>> values(-1, 1);
    for (Element& element : buffers_.emplace_back(count)) Store(values(random_), element);
    return {Binding(buffers_.size() - 1, count * sizeof(Element)), Traits<Element>::kType, shape,
            strides};
  }

  static int64_t IndexOf(const hal::View& view, int64_t p, int64_t i, int64_t j) {
    return p * view.strides[0] + i * view.strides[1] + j * view.strides[2];
  }

  double Reference(int64_t p, int64_t i, int64_t j) const {
    const Element* a = buffers_[0].data();
    const Element* b = buffers_[1].data();
    int64_t left = IndexOf(gemm_.a, p, i, 0);
    int64_t right = IndexOf(gemm_.b, p, 0, j);
    const int64_t left_step = gemm_.a.strides[2];
    const int64_t right_step = gemm_.b.strides[1];
    double sum = 0;
    for (int64_t k = gemm_.a.shape[2]; k > 0; --k, left += left_step, right += right_step) {
      sum += double{Widen(a[left])} * Widen(b[right]);
    }
    sum *= gemm_.alpha;
    if (gemm_.bias) sum += Widen(buffers_[gemm_.bias->range.index][j]);
    if (gemm_.addend)
      sum += Widen(buffers_[gemm_.addend->range.index][IndexOf(*gemm_.addend, p, i, j)]);
    return Activate(gemm_.activation, sum);
  }

  std::mt19937& random_;
  hal::Gemm gemm_;
  // a, b, out, then the rest.
  std::vector<std::vector<Element>> buffers_;
  std::vector<double> expected_;
};

template <typename Element>
class Gemm : public testing::Test {};
using Elements = testing::Types<F16, Bf16, float, double>;
TYPED_TEST_SUITE(Gemm, Elements);

TYPED_TEST(Gemm, MatchesADoubleReferenceAtEveryLevel) {
  std::mt19937 random(5);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int round = 0; round < 200; ++round) {
    const int64_t batch = pick({1, 1, 3});
    const int64_t m = pick({1, 2, 7, 19});
    const int64_t n = pick({1, 3, 16, 37});
    Problem<TypeParam> problem(random, batch, m, n, pick({0, 1, 2, 5, 33, 270}));
    const auto level = static_cast<Level>(round % (static_cast<int>(HostLevel()) + 1));
    ASSERT_OK(problem.RunTiles(level, 4));
    ASSERT_TRUE(problem.Matches()) << NameOf(level);
  }
}

TYPED_TEST(Gemm, TilesCoverALargeResultWithoutMoreThreads) {
  const auto count_threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  std::mt19937 random(6);
  Driver driver;
  const auto before = count_threads();
  for (const Shape& size : {Shape{1, 150, 131, 70}, Shape{2, 530, 3, 9}, Shape{1, 1, 1100, 600}}) {
    Problem<TypeParam> problem(random, size[0], size[1], size[2], size[3]);
    ASSERT_OK(problem.RunOn(driver));
    EXPECT_TRUE(problem.Matches());
  }
  EXPECT_LE(count_threads(), before);
}

TEST(Epilogue, GeluHoldsFarFromZeroAndKeepsNan) {
  const std::vector<float> inputs = {-3e38F, -1e4F, -20, -5,   -0.5F, 0,  1e-20F,
                                     0.5F,   5,     20,  1e4F, 3e38F, NAN};
  for (const auto& [kernel, reference] :
       {std::pair(Activation::kGelu, hal::Activation::kGelu),
        std::pair(Activation::kGeluTanh, hal::Activation::kGeluTanh),
        std::pair(Activation::kRelu, hal::Activation::kRelu)}) {
    std::vector<float> sums = inputs;
    std::vector<float> out(inputs.size());
    Rows<float>::Finish(HostLevel(), sums.data(), {.activation = kernel}, out.data(),
                        std::ssize(out));
    for (size_t i = 0; i + 1 < inputs.size(); ++i) {
      const double expected = Activate(reference, inputs[i]);
      EXPECT_NEAR(out[i], expected, 1e-6 * (1 + std::abs(expected))) << inputs[i];
    }
    EXPECT_TRUE(std::isnan(out.back()));
  }
}

// Checks every value of a 16-bit type against its definition, and the rounding on each side of it.
template <typename Element>
void CheckEveryValue(int fraction_bits, int bias) {
  const auto narrow = [](float value) {
    Element element;
    Store(value, element);
    return element.bits;
  };
  const auto value_of = [&](int bits) {
    const int exponent = bits >> fraction_bits;
    const int fraction = bits % (1 << fraction_bits) + (exponent == 0 ? 0 : 1 << fraction_bits);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  };
  const auto infinity = static_cast<uint16_t>((2 * bias + 1) << fraction_bits);
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_TRUE(Widen(Element{bits}) == value && Widen(Element{narrow(-value)}) == -value &&
                narrow(value) == bits && narrow(tie) == bits + bits % 2 &&
                narrow(std::nextafter(tie, 0.F)) == bits &&
                narrow(std::nextafter(tie, INFINITY)) == bits + 1)
        << bits;
  }
  EXPECT_EQ(narrow(INFINITY), infinity);
  EXPECT_EQ(Widen(Element{infinity}), INFINITY);
  EXPECT_TRUE(std::isnan(Widen(Element{narrow(std::bit_cast<float>(0x7f800001))})));
}

TEST(Element, F16RoundsToNearestEven) { CheckEveryValue<F16>(10, 15); }
TEST(Element, Bf16RoundsToNearestEven) { CheckEveryValue<Bf16>(7, 127); }

}  // namespace
}  // namespace shunter::cpu
