#pragma once

#include "backends/hal/device.h"

namespace shunter::cuda {

// One device per visible NVIDIA GPU.
hal::Backend GetBackend();

}  // namespace shunter::cuda
