#include "backends/cpu/bulk.h"

#include <algorithm>
#include <cstring>

namespace shunter::cpu {
namespace {

template <typename Pass>
void InBlocks(ThreadPool& pool, uint64_t size, Pass pass) {
  constexpr uint64_t kBlock = 2 << 20;
  const auto body = [&](uint64_t begin, uint64_t end) {
    pass(begin * kBlock, std::min(end * kBlock, size) - begin * kBlock);
    return absl::OkStatus();
  };
  pool.ParallelFor((size + kBlock - 1) / kBlock, body).IgnoreError();
}

}  // namespace

void CopyBytes(ThreadPool& pool, const std::byte* from, std::byte* to, uint64_t size) {
  InBlocks(pool, size,
           [=](uint64_t at, uint64_t count) { std::memcpy(to + at, from + at, count); });
}

void FillBytes(ThreadPool& pool, uint8_t byte, std::byte* to, uint64_t size) {
  InBlocks(pool, size, [=](uint64_t at, uint64_t count) { std::memset(to + at, byte, count); });
}

}  // namespace shunter::cpu
