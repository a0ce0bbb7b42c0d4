// ONNX's numbers for element types, which its files and ONNX Runtime share.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/data_type.h"

namespace shunter {

// By ONNX's number. 14 and 15 are complex, and all past 16 are narrower than a byte or 8-bit
// floats.
inline constexpr std::array kOnnxTypes = {
    DataType::kUnspecified, DataType::kF32,  DataType::kU8,          DataType::kI8,
    DataType::kU16,         DataType::kI16,  DataType::kI32,         DataType::kI64,
    DataType::kString,      DataType::kBool, DataType::kF16,         DataType::kF64,
    DataType::kU32,         DataType::kU64,  DataType::kUnspecified, DataType::kUnspecified,
    DataType::kBf16};

constexpr DataType FromOnnxType(int32_t number) {
  const auto index = static_cast<size_t>(number);
  return kOnnxTypes[index < kOnnxTypes.size() ? index : 0];
}

constexpr int32_t ToOnnxType(DataType type) {
  return static_cast<int32_t>(std::ranges::find(kOnnxTypes, type) - kOnnxTypes.begin());
}

}  // namespace shunter
