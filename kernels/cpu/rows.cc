#include "kernels/cpu/rows.h"

#include <cmath>
#include <numbers>

namespace shunter::cpu {
namespace {

// The C library's exp and erfc are calls, which would keep the f32 loops from vectorising.
float Exp(float x) {
  constexpr float kLimit = 87;
  const float bounded = x < -kLimit ? -kLimit : (x < kLimit ? x : kLimit);
  // Floats of this size are whole numbers, so the addition rounds and leaves n in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = bounded * std::numbers::log2e_v<float> + kRounder;
  const float n = shifted - kRounder;
  // x - n ln 2, with ln 2 in two parts of which the first multiplies exactly.
  const float r = bounded - n * 0.693359375F + n * 2.12194440e-4F;
  const float series =
      1 +
      r * (1 + r * (1.F / 2 + r * (1.F / 6 + r * (1.F / 24 + r * (1.F / 120 + r * (1.F / 720))))));
  const float result =
      series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -kLimit ? 0 : (x > kLimit ? INFINITY : result);
}

// Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
float Erfc(float x) {
  const float t = 1 / (1 + 0.3275911F * std::abs(x));
  const float tail =
      t *
      (0.254829592F +
       t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)))) *
      Exp(-x * x);
  return x < 0 ? 2 - tail : tail;
}

double Exp(double x) { return std::exp(x); }
double Erfc(double x) { return std::erfc(x); }

template <typename Real>
void Activate(Activation activation, Real* values, int64_t count) {
  const auto apply = [&](auto function) {
    for (int64_t i = 0; i < count; ++i) values[i] = function(values[i]);
  };
  constexpr Real kRootTwo = std::numbers::sqrt2_v<Real>;
  switch (activation) {
    case Activation::kIdentity:
      return;
    case Activation::kRelu:
      return apply([](Real x) { return x < 0 ? 0 : x; });
    case Activation::kGelu:
      return apply([](Real x) { return x / 2 * Erfc(x * (-1 / kRootTwo)); });
    case Activation::kGeluTanh:
      // (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
      return apply([](Real x) {
        constexpr Real kScale = -2 * kRootTwo * std::numbers::inv_sqrtpi_v<Real>;
        return x / (1 + Exp(kScale * (x + static_cast<Real>(0.044715) * x * x * x)));
      });
  }
}

}  // namespace

template <typename Element>
void Rows<Element>::Convert(Level level, const Element* from, Wide<Element>* to, int64_t count) {
  RunVectorised(level, [=]<int>() {
    for (int64_t i = 0; i < count; ++i) to[i] = Widen(from[i]);
  });
}

template <typename Element>
void Rows<Element>::Finish(Level level, Wide<Element>* sums, const Epilogue<Element>& epilogue,
                           Element* out, int64_t count) {
  RunVectorised(level, [=]<int>() {
    if (const auto alpha = static_cast<Wide<Element>>(epilogue.alpha); alpha != 1) {
      for (int64_t i = 0; i < count; ++i) sums[i] *= alpha;
    }
    for (const Element* term : {epilogue.bias, epilogue.addend}) {
      if (term == nullptr) continue;
      for (int64_t i = 0; i < count; ++i) sums[i] += Widen(term[i]);
    }
    Activate(epilogue.activation, sums, count);
    for (int64_t i = 0; i < count; ++i) Store(sums[i], out[i]);
  });
}

template struct Rows<F16>;
template struct Rows<Bf16>;
template struct Rows<float>;
template struct Rows<double>;

}  // namespace shunter::cpu
