// Descriptions of 16-bit tensors for sm_90's copy engine. Each box is 64 elements wide, and is
// swizzled in shared memory as the tensor cores want it.
#pragma once

#include <cstdint>

#include "backends/cuda/driver.h"
#include "backends/cuda/operands.h"

namespace shunter::cuda {

inline constexpr uint32_t kBoxColumns = 64;

// Dense rows that start on multiples of kVectorBytes.
struct Rows {
  int64_t count = 0;
  int64_t length = 0;
  int64_t stride = 0;
};

absl::Status MapRows(CUtensorMap& map, CUdeviceptr address, const Rows& rows, uint32_t box_rows);

// Whether MapWindows can describe such a walk.
bool CanMapWindows(const Shape& filter_shape, const Window& window);

// For a channels-last `image` of rank 4. A box has a row for each of `box_rows` consecutive
// positions of the window.
absl::Status MapWindows(CUtensorMap& map, CUdeviceptr address, const Tensor& image,
                        const Shape& filter_shape, const Window& window, uint32_t box_rows);

}  // namespace shunter::cuda
