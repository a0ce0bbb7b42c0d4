#pragma once

#include "backends/hal/device.h"

namespace shunter::cpu {

// One device per NUMA node that this process may run on.
hal::Backend GetBackend();

}  // namespace shunter::cpu
