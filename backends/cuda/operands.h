// What the algorithm of a library call may depend on: everything but the addresses.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "backends/hal/plan.h"

namespace shunter::cuda {

// The widest access that any kernel makes, in bytes.
inline constexpr uint32_t kVectorBytes = 16;

struct Tensor {
  DataType type = DataType::kUnspecified;
  Shape shape;
  Shape strides;
  // Of its address, up to kVectorBytes.
  uint32_t alignment = kVectorBytes;
  // A weight: no command writes it, and it is unlikely to be in the card's cache.
  bool constant = false;
  // It lives in the call's workspace.
  bool temporary = false;

  int64_t Elements() const;
  // From the first element to the end of the last.
  uint64_t Bytes() const;
  // The alignment that the start of every row has, a row being a run of stride 1.
  uint32_t RowAlignment() const;
};

// A temporary of the same type and shape. `order` lists its axes from the innermost, which is
// padded to a multiple of `row_bytes`.
Tensor TemporaryLike(const Tensor& tensor, const Shape& order, uint32_t row_bytes = 1);

// How a convolution's window moves. One entry per spatial axis.
struct Window {
  Shape stride;
  Shape padding;
  Shape dilation;
};

// The order of a library call's operands.
enum Slot : uint8_t {
  // a, input or query.
  kLeft,
  // b, filter or key.
  kRight,
  // addend or value.
  kExtra,
  kBias,
  kOut,
};
inline constexpr size_t kSlots = 5;

struct Operands {
  // A bias has the shape of what it is added to, with strides of 0 where it repeats.
  std::array<std::optional<Tensor>, kSlots> tensors;
  hal::Activation activation = hal::Activation::kIdentity;
  // The addend is the output itself.
  bool in_place = false;

  bool has(Slot slot) const { return tensors[slot].has_value(); }
  const Tensor& operator[](Slot slot) const { return *tensors[slot]; }
  Tensor& operator[](Slot slot) { return *tensors[slot]; }

  DataType type() const { return tensors[kOut]->type; }
  bool is_16_bit() const { return SizeOf(type()) == 2; }
  // Whether there is anything to do after a product: a bias, an addend or an activation.
  bool HasEpilogue() const;

  // One line that tells different operands apart.
  std::string Describe() const;
};

}  // namespace shunter::cuda
