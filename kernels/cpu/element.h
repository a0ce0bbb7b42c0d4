// Floating-point elements, and conversions to and from the type that they are computed in. These
// choose between values rather than branch, so loops over them vectorise.
#pragma once

#include <bit>
#include <cstdint>

namespace shunter::cpu {

struct F16 {
  uint16_t bits;
};

struct Bf16 {
  uint16_t bits;
};

inline float Widen(float value) { return value; }
inline double Widen(double value) { return value; }
inline float Widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
inline constexpr int32_t kF16Rebias = (127 - 15) << 23;

inline float Widen(F16 value) {
  const int32_t magnitude = value.bits & 0x7fff;
  const int32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kF16Rebias : kF16Rebias);
  const auto subnormal = std::bit_cast<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  return std::bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

// Each rounds to the nearest value, and a tie to the even one.
inline void Store(float value, float& to) { to = value; }
inline void Store(double value, double& to) { to = value; }

inline void Store(float value, Bf16& to) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  to.bits = ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16;
}

inline void Store(float value, F16& to) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto magnitude = static_cast<int32_t>(bits & 0x7fffffff);
  int32_t result = (magnitude - kF16Rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as f16's subnormals are, so the addition does the rounding.
  const auto subnormal =
      std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<int32_t>(0.5F);
  result = magnitude < std::bit_cast<int32_t>(0x1p-14F) ? subnormal : result;
  result = magnitude >= std::bit_cast<int32_t>(0x1p16F) ? 0x7c00 : result;
  result = magnitude > 0x7f800000 ? 0x7e00 : result;
  to.bits = (bits >> 16 & 0x8000) | result;
}

// float, or double for double.
template <typename Element>
using Wide = decltype(Widen(Element()));

}  // namespace shunter::cpu
