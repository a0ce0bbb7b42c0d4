// Memory on the card that is shared with other processes.
#pragma once

#include <memory>
#include <string_view>

#include "backends/cuda/memory.h"

namespace shunter::cuda {

// An allocation of its own, since an fd exposes all of one. `stream` zeroes it.
absl::StatusOr<hal::SharedMemory> AllocateShared(const Context& context, hal::Budget& budget,
                                                 CUstream stream, uint64_t size);

// The first `size` bytes of an allocation on this card that another process has exported.
absl::StatusOr<hal::SharedMemory> ImportShared(const Context& context, hal::FdKind kind, int fd,
                                               uint64_t size);

// The same from cudaIpcGetMemHandle, which is what Triton's clients send.
absl::StatusOr<std::unique_ptr<Memory>> ImportIpcHandle(const Context& context,
                                                        std::string_view handle, uint64_t size);

}  // namespace shunter::cuda
