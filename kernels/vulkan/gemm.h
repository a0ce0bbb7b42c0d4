// gemm.comp and matrix_gemm.comp, compiled when the program is built, and what they take.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace shunter::vulkan {

// A workgroup computes a square of `out` with this side.
inline constexpr uint32_t kGemmTile = 64;
// The terms that each pass of its main loop adds.
inline constexpr uint32_t kGemmDepth = 16;
inline constexpr uint32_t kGemmThreads = 256;
// How many numbers it keeps in shared memory, each as wide as a sum.
inline constexpr uint32_t kGemmSharedNumbers = 2 * kGemmDepth * (kGemmTile + 4);
// In order: a, b, out, bias and addend.
inline constexpr uint32_t kGemmBuffers = 5;

// The push constants. Strides count elements, and are for the batch, the row and the column.
struct GemmConstants {
  // The bytes from the start of each buffer to its first element.
  std::array<uint32_t, kGemmBuffers> skews = {};
  uint32_t batch = 0;
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
  std::array<uint32_t, 3> a_strides = {};
  std::array<uint32_t, 3> b_strides = {};
  std::array<uint32_t, 2> out_strides = {};
  std::array<uint32_t, 2> addend_strides = {};
  uint32_t has_bias = 0;
  uint32_t has_addend = 0;
  // Identity, ReLU, GELU, or GELU through tanh.
  uint32_t activation = 0;
  // The bits of a double for f64, and otherwise those of a float.
  uint64_t alpha = 0;
};
static_assert(sizeof(GemmConstants) == 96);

enum class GemmType { kF16, kBf16, kF32, kF64 };

std::span<const uint32_t> GemmCode(GemmType type);

// matrix_gemm.comp has the same buffers and constants, and is for f16 with k above 0. It moves
// units of this many elements, so each operand must be whole units, all of them aligned.
inline constexpr uint32_t kMatrixGemmUnit = 8;
inline constexpr uint32_t kMatrixGemmTile = 128;
inline constexpr uint32_t kMatrixGemmThreads = 128;
inline constexpr uint32_t kMatrixGemmSubgroup = 32;
inline constexpr uint32_t kMatrixGemmSharedBytes = 36 << 10;

// For each operand: whether its units run along k, or else along m or n.
struct MatrixGemmLayout {
  bool a_by_terms = false;
  bool b_by_terms = false;
};

// It uses SPV_NV_cooperative_matrix.
std::span<const uint32_t> MatrixGemmCode(MatrixGemmLayout layout);

}  // namespace shunter::vulkan
