// String tensors: each element is a little-endian 32-bit length, and then that many bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace shunter {

// `element` is under 4 GiB.
void AppendElement(std::string& data, std::string_view element);

// Removes the first element from `data`. Gives nothing if it is cut short. The length is read only
// once, so another process may be writing the bytes.
std::optional<std::string_view> TakeElement(std::string_view& data);

// INVALID_ARGUMENT unless `data` is exactly `count` elements.
absl::Status CheckElements(std::string_view data, uint64_t count);

}  // namespace shunter
