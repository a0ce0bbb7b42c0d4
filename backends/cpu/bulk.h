// memcpy and memset, shared among the pool when they are large. A size of 0 allows null pointers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/thread_pool.h"

namespace shunter::cpu {

void CopyBytes(ThreadPool& pool, const std::byte* from, std::byte* to, uint64_t size);
void FillBytes(ThreadPool& pool, uint8_t byte, std::byte* to, uint64_t size);

}  // namespace shunter::cpu
