#pragma once

#include <memory>

#include "backends/hal/device.h"

namespace shunter::vulkan {

// One device for each that a Vulkan driver offers, software ones included.
hal::Backend GetBackend();

// Opens the drivers, which stay loaded while the result lives.
std::shared_ptr<void> WarmUp();

}  // namespace shunter::vulkan
