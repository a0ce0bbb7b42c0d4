// How the type named by F16, BF16, F32 or F64 is stored, and what it is computed in. The 16-bit
// types are converted by hand, since a driver may flush their subnormals or round towards zero.

#if defined(F64)
#define Real double
#define Real4 dvec4
#define ELEMENT_BYTES 8
#elif defined(F32)
#define Real float
#define Real4 vec4
#define ELEMENT_BYTES 4
#else
#define Real float
#define Real4 vec4
#define ELEMENT_BYTES 2
#endif

#if defined(F32) || defined(F64)

#define Stored Real
#define LOAD(element) (element)
#define TO_STORED(value) (value)

#else

#extension GL_EXT_shader_16bit_storage : require
#define Stored uint16_t
#define LOAD(element) Widen(uint(element))
#define TO_STORED(value) uint16_t(Narrow(value))

// Drops `count` low bits, rounding to the nearest and on a tie to even.
uint RoundOff(uint bits, uint count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

#if defined(BF16)

float Widen(uint bits) { return uintBitsToFloat(bits << 16); }

uint Narrow(float value) {
  const uint bits = floatBitsToUint(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : RoundOff(bits, 16);
}

#else

// The least subnormal.
const float kLeast = 1.0 / 16777216;

float Widen(uint bits) {
  const float subnormal = float(bits & 0x3ff) * ((bits & 0x8000) != 0 ? -kLeast : kLeast);
  return (bits & 0x7c00) == 0 ? subnormal : unpackHalf2x16(bits).x;
}

uint Narrow(float value) {
  const uint sign = floatBitsToUint(value) >> 16 & 0x8000;
  const uint bits = floatBitsToUint(value) & 0x7fffffff;
  if (bits > 0x7f800000) return 0x7e00;
  if (bits < (127 - 14) << 23) return sign | uint(roundEven(abs(value) * (1 / kLeast)));
  return sign | min(RoundOff(bits - ((127 - 15) << 23), 13), 0x7c00);
}

#endif
#endif
