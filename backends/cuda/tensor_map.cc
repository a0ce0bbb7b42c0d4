#include "backends/cuda/tensor_map.h"

#include <array>

namespace shunter::cuda {
namespace {

constexpr uint64_t kElementBytes = 2;
constexpr int64_t kLongestStride = 8;
constexpr int64_t kLongestReach = 127;

// From the first pixel of a window to its last.
int64_t Reach(const Shape& filter_shape, const Window& window, size_t axis) {
  return (filter_shape[2 + axis] - 1) * window.dilation[axis];
}

}  // namespace

absl::Status MapRows(CUtensorMap& map, CUdeviceptr address, const Rows& rows, uint32_t box_rows) {
  const std::array<cuuint64_t, 2> extents = {static_cast<cuuint64_t>(rows.length),
                                             static_cast<cuuint64_t>(rows.count)};
  const cuuint64_t stride = (rows.count > 1 ? rows.stride : rows.length) * kElementBytes;
  const std::array<cuuint32_t, 2> box = {kBoxColumns, box_rows};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  return CUDA_CALL(cuTensorMapEncodeTiled, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(),
                   reinterpret_cast<void*>(address), extents.data(), &stride, box.data(),
                   steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

bool CanMapWindows(const Shape& filter_shape, const Window& window) {
  const auto fits = [&](size_t axis) {
    return window.stride[axis] <= kLongestStride && window.padding[axis] <= kLongestReach &&
           Reach(filter_shape, window, axis) <= kLongestReach;
  };
  return window.stride.size() == 2 && fits(0) && fits(1);
}

absl::Status MapWindows(CUtensorMap& map, CUdeviceptr address, const Tensor& image,
                        const Shape& filter_shape, const Window& window, uint32_t box_rows) {
  // The driver lists axes from the innermost.
  constexpr std::array<size_t, 4> kAxes = {1, 3, 2, 0};
  std::array<cuuint64_t, 4> extents = {};
  std::array<cuuint64_t, 4> strides = {};
  for (size_t index = 0; index < kAxes.size(); ++index) {
    extents[index] = image.shape[kAxes[index]];
    strides[index] = image.strides[kAxes[index]] * kElementBytes;
  }
  // The corners bound where a window may start, relative to the image's own.
  std::array<int, 2> lower = {};
  std::array<int, 2> upper = {};
  std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  for (size_t index = 0; index < 2; ++index) {
    const size_t axis = 1 - index;
    lower[index] = -window.padding[axis];
    upper[index] = window.padding[axis] - Reach(filter_shape, window, axis);
    steps[1 + index] = window.stride[axis];
  }
  return CUDA_CALL(cuTensorMapEncodeIm2col, &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(),
                   reinterpret_cast<void*>(address), extents.data(), &strides[1], lower.data(),
                   upper.data(), kBoxColumns, box_rows, steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                   CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace shunter::cuda
