// The elements of a tensor whose bytes may have any alignment.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "kernels/cpu/element.h"

namespace shunter::api::kserve {

// Calls `visit` with a zero of the C++ type for `type`.
template <typename Visit>
absl::Status VisitElementType(DataType type, Visit visit) {
  switch (type) {
    case DataType::kBool:
      return visit(bool{});
    case DataType::kI8:
      return visit(int8_t{});
    case DataType::kI16:
      return visit(int16_t{});
    case DataType::kI32:
      return visit(int32_t{});
    case DataType::kI64:
      return visit(int64_t{});
    case DataType::kU8:
      return visit(uint8_t{});
    case DataType::kU16:
      return visit(uint16_t{});
    case DataType::kU32:
      return visit(uint32_t{});
    case DataType::kU64:
      return visit(uint64_t{});
    case DataType::kF16:
      return visit(cpu::F16{});
    case DataType::kBf16:
      return visit(cpu::Bf16{});
    case DataType::kF32:
      return visit(float{});
    case DataType::kF64:
      return visit(double{});
    default:
      return absl::InvalidArgumentError("its elements are not numbers");
  }
}

// Gives 16-bit floats as floats.
template <typename Element>
auto LoadElement(std::string_view data, size_t index) {
  if constexpr (std::is_same_v<Element, bool>) {
    return data[index] != 0;
  } else {
    Element element;
    std::memcpy(&element, data.data() + index * sizeof(Element), sizeof(Element));
    if constexpr (std::is_integral_v<Element>) {
      return element;
    } else {
      return cpu::Widen(element);
    }
  }
}

template <typename Element>
void AppendBytesOf(Element element, std::string& data) {
  data.append(reinterpret_cast<const char*>(&element), sizeof(element));
}

// The type that the protocol calls `name`.
absl::StatusOr<DataType> ParseDataType(std::string_view name);

// INVALID_ARGUMENT if a tensor of that shape does not have `count` elements.
absl::Status CheckElementCount(std::span<const int64_t> shape, uint64_t count);

}  // namespace shunter::api::kserve
