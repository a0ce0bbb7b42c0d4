#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"

namespace shunter::module {

// The elements of a NumPy .npy file. Fails unless they are plain numbers, little-endian, in
// row-major order and all present.
absl::StatusOr<std::span<const std::byte>> ElementsOfNpy(std::span<const std::byte> file);

}  // namespace shunter::module
