#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace shunter::module {

struct NpyArray {
  // As the module format names it, such as "f32". Empty for bytes and opaque types.
  std::string type;
  std::span<const std::byte> elements;
};

// Reads a NumPy .npy file. Fails unless its elements are plain numbers, little-endian, in
// row-major order and all present.
absl::StatusOr<NpyArray> ReadNpy(std::span<const std::byte> file);

}  // namespace shunter::module
