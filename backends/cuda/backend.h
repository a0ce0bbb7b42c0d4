#pragma once

#include "backends/hal/device.h"

namespace shunter::cuda {

// One device per visible NVIDIA GPU.
hal::Backend GetBackend();

// Opens the driver and the libraries, as far as they are there, and makes no context.
void WarmUp();

}  // namespace shunter::cuda
