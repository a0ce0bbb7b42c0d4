// What the kernels share. ELEMENT is f16, bf16, f32 or f64. No toolkit header is used, because
// there may be none where these are compiled.
#pragma once

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;
using u16 = unsigned short;

// Each type converts to and from Wide, in which its arithmetic is done.
struct f16 {
  using Wide = float;
  u16 bits;

  __device__ float Widen() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  __device__ static f16 Narrow(float value) {
    f16 result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
  }
};

struct bf16 {
  using Wide = float;
  u16 bits;

  __device__ float Widen() const { return __uint_as_float(u32{bits} << 16); }
  __device__ static bf16 Narrow(float value) {
#if __CUDA_ARCH__ >= 800
    bf16 result;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    return result;
#else
    const u32 word = __float_as_uint(value);
    return {static_cast<u16>(value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16)};
#endif
  }
};

template <typename Number>
struct Native {
  using Wide = Number;
  Number value;

  __device__ Number Widen() const { return value; }
  __device__ static Native Narrow(Number value) { return {value}; }
};
using f32 = Native<float>;
using f64 = Native<double>;

using Element = ELEMENT;
using Wide = Element::Wide;

#define TEXT_OF(word) #word
#define EXPANDED_TEXT_OF(word) TEXT_OF(word)
// For naming the type in an instruction.
#define ELEMENT_TEXT EXPANDED_TEXT_OF(ELEMENT)

// Two 16-bit elements in one word.
__device__ inline u32 NarrowPair(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT_TEXT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <typename Half = Element>
__device__ float2 WidenPair(u32 pair) {
  return {Half{static_cast<u16>(pair)}.Widen(), Half{static_cast<u16>(pair >> 16)}.Widen()};
}

__device__ inline float Infinity() { return __int_as_float(0x7f800000); }

__device__ inline float QuickExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A kernel may be started before the one ahead of it has ended. It must call this before it
// touches anything but weights.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In the order of hal::Activation.
enum Activation { kIdentity, kRelu, kGelu, kGeluTanh };

// Keeps a NaN.
__device__ inline double Relu(double x) { return x < 0 ? 0 : x; }
__device__ inline float Relu(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0 ? 0 : x;
#endif
}

__device__ inline Wide Gelu(Wide x) {
  if constexpr (sizeof(Element) > 2) {
    return Wide(0.5) * x * erfc(x * Wide(-0.70710678118654752440));
  } else {
    // A minimax fit of log2(Phi(-t)) on [0, 6]. The result is within 7e-7, or an eighth of the
    // rounding error of an f16, at a third of the cost of erfc.
    const float t = fminf(fabsf(x), 6);
    float power = 3.24265064e-05f;
    power = fmaf(power, t, -7.50350775e-04f);
    power = fmaf(power, t, 7.95962433e-03f);
    power = fmaf(power, t, -5.31038503e-02f);
    power = fmaf(power, t, -4.59108151e-01f);
    power = fmaf(power, t, -1.15106233f);
    power = fmaf(power, t, -1.00000597f);
    return fmaf(-t, QuickExp2(power), Relu(x));
  }
}

// (1 + tanh(u)) / 2 is the logistic function of 2u, which loses nothing to cancellation.
__device__ inline Wide GeluTanh(Wide x) {
  const Wide exponent = x * (Wide(-1.59576912160573071176) + Wide(-0.07135481627260024878) * x * x);
  if constexpr (sizeof(Element) > 2) {
    return x / (1 + exp(exponent));
  } else {
    return __fdividef(x, 1 + __expf(exponent));
  }
}

template <int Count>
__device__ void Activate(Wide (&values)[Count], int activation) {
  if (activation == kRelu) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = Relu(values[i]);
  } else if (activation == kGelu) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = Gelu(values[i]);
  } else if (activation == kGeluTanh) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = GeluTanh(values[i]);
  }
}

struct RowStrides {
  i64 batch, head, row;

  __device__ i64 Offset(i64 in_batch, i64 in_heads, i64 in_rows = 0) const {
    return in_batch * batch + in_heads * head + in_rows * row;
  }
};

struct AttentionShape {
  RowStrides query, key, value, bias, out;
  i64 batch, heads, heads_per_key, queries, keys, depth, value_depth, causal;
  double scale;
};
