#include "backends/cuda/operands.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shunter::cuda {

int64_t Tensor::Elements() const {
  uint64_t count = 1;
  for (int64_t extent : shape) count *= extent;
  return static_cast<int64_t>(count);
}

uint64_t Tensor::Bytes() const {
  if (Elements() == 0) return 0;
  uint64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * SizeOf(type);
}

uint32_t Tensor::RowAlignment() const {
  uint64_t common = alignment;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != 1) {
      common = std::gcd(common, static_cast<uint64_t>(strides[axis]) * SizeOf(type));
    }
  }
  return common;
}

Tensor TemporaryLike(const Tensor& tensor, const Shape& order, uint32_t row_bytes) {
  Tensor result = {tensor.type, tensor.shape, tensor.strides};
  result.temporary = true;
  int64_t stride = 1;
  for (int64_t axis : order) {
    result.strides[axis] = stride;
    stride *= tensor.shape[axis];
    while (stride * SizeOf(tensor.type) % row_bytes != 0) ++stride;
  }
  return result;
}

bool Operands::HasEpilogue() const {
  return has(kBias) || has(kExtra) || activation != hal::Activation::kIdentity;
}

std::string Operands::Describe() const {
  std::string text;
  for (const std::optional<Tensor>& tensor : tensors) {
    if (!tensor) {
      text += "- ";
      continue;
    }
    absl::StrAppend(&text, FormatTensorType(tensor->type, tensor->shape), "{",
                    absl::StrJoin(tensor->strides, ","), "}@", tensor->alignment,
                    tensor->constant ? "c " : " ");
  }
  return absl::StrCat(text, "activation=", activation, in_place ? " in-place" : "");
}

}  // namespace shunter::cuda
