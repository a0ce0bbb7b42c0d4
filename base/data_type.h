// Element types and shapes, free of protobuf so that backends can use them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"

namespace shunter {

// The numbers are those of shunter.v1.DataType.
enum class DataType : int32_t {
  kUnspecified = 0,
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBf16,
  kF32,
  kF64,
  // For ONNX models only. See string_tensor.h.
  kString,
};

inline constexpr size_t kMaxRank = 8;
inline constexpr int kMaxOnnxRank = 32;
using Shape = absl::InlinedVector<int64_t, 5>;

// Zero for strings, and for anything that is not a type.
uint32_t SizeOf(DataType type);

constexpr bool IsFloat(DataType type) { return type >= DataType::kF16 && type <= DataType::kF64; }

// Of a shape whose size has been checked.
uint64_t CountElements(std::span<const int64_t> shape);

// "f32"; "unknown" for anything that is not a type.
const char* NameOf(DataType type);

// "f32[1,3,224,224]".
std::string FormatTensorType(DataType type, std::span<const int64_t> shape);

}  // namespace shunter
