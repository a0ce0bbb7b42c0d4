#pragma once

#include "backends/hal/device.h"

namespace shunter::cpu {

// One device per NUMA node that this process may run on.
hal::Backend GetBackend();

// A device of cores `first` to `last`, counted from 0 over all that this process may run on.
absl::StatusOr<std::unique_ptr<hal::Device>> OpenCores(hal::DeviceOptions options, uint32_t first,
                                                       uint32_t last);

// For a GPU's worker: moves this process's threads and new memory to the node with that number. It
// does nothing on a machine of one node, or if the process may use none of that node's cores.
void MoveToNode(int number);

}  // namespace shunter::cpu
