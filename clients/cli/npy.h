// NumPy's .npy files. NumPy has no bf16, and saves that of ml_dtypes as two opaque bytes ("V2").
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shunter/types.h"

namespace shunter::cli {

// Takes format versions 1 to 3 in either byte order and either axis order. The result is
// little-endian and row-major, and has no name.
absl::StatusOr<client::Tensor> ParseNpy(std::string file);

// What comes before the tensor's bytes in its file.
absl::StatusOr<std::string> NpyHeader(const client::Tensor& tensor);

}  // namespace shunter::cli
