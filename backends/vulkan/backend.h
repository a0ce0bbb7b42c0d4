#pragma once

#include "backends/hal/device.h"

namespace shunter::vulkan {

// One device for each that a Vulkan driver offers, software ones included.
hal::Backend GetBackend();

}  // namespace shunter::vulkan
