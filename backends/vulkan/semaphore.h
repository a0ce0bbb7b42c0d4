#pragma once

#include "backends/hal/semaphore.h"
#include "backends/vulkan/context.h"

namespace shunter::vulkan {

// As hal::Device::ShareSemaphore. The context outlives the result.
absl::StatusOr<hal::SharedSemaphore> ShareSemaphore(Context& context, const UniqueFd& fd);

}  // namespace shunter::vulkan
