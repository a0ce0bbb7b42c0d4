// What the machine and this process's control groups allow. `root` stands for "/".
#pragma once

#include <cstdint>
#include <filesystem>

namespace shunter::cpu {

struct MemoryLimits {
  uint64_t total = UINT64_MAX;
  // Unused, or holding only cached files. Swap does not count.
  uint64_t available = UINT64_MAX;
};

// A figure that cannot be read is no limit.
MemoryLimits ReadMemoryLimits(const std::filesystem::path& root = "/");

// The quota of processor time, in cores, rounded up.
uint64_t ReadCpuQuota(const std::filesystem::path& root = "/");

// The threads for a node with `cores` of `all_cores`, so that the nodes together keep to the quota
// as nearly as whole threads can. At least one.
uint64_t ShareOfQuota(uint64_t quota, uint64_t cores, uint64_t all_cores);

}  // namespace shunter::cpu
