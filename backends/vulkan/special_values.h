#pragma once

#include <cstdint>
#include <span>

#include "backends/vulkan/spirv_words.h"

namespace shunter::vulkan {

// Unless code says otherwise, a driver may assume that no number is a NaN or infinite, and NVIDIA's
// does. Given valid code that is silent, this gives code that says so for each of its types of
// float whose width is in `widths`.
Words KeepSpecialValues(std::span<const uint32_t> code, std::span<const uint32_t> widths);

}  // namespace shunter::vulkan
