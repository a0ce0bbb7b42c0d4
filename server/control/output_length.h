#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "server/module/entry_point.h"

namespace shunter::control {

// The rows of `output` that hold results. `count` is the integer scalar that its `length` names,
// and `value` points to what the call has left there.
absl::StatusOr<int64_t> ReadLength(const module::TensorLayout& output,
                                   const module::TensorLayout& count, const std::byte* value);

}  // namespace shunter::control
