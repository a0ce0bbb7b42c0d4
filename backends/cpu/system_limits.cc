#include "backends/cpu/system_limits.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace shunter::cpu {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words ReadWords(const fs::path& path, const char* separators = " \n") {
  return absl::StrSplit(ReadFile(path, 1 << 20).value_or(""), absl::ByAnyChar(separators),
                        absl::SkipEmpty());
}

// Nothing for "max" and "-1", which mean no limit.
std::optional<uint64_t> NumberAt(const Words& words, size_t index) {
  uint64_t value = 0;
  if (index >= words.size() || !absl::SimpleAtoi(words[index], &value)) return std::nullopt;
  return value;
}

std::optional<uint64_t> NumberAfter(const Words& words, const std::string& key) {
  return NumberAt(words, std::ranges::find(words, key) - words.begin() + 1);
}

struct Group {
  fs::path directory;
  // Version 2 of the interface.
  bool unified = false;
};

// The groups that hold this process, and all above them.
std::vector<Group> GroupsFor(const fs::path& root, const std::string& controller) {
  std::vector<Group> groups;
  for (const std::string& line : ReadWords(root / "proc/self/cgroup", "\n")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool unified = fields[1].empty();
    const Words controllers = absl::StrSplit(fields[1], ',');
    if (!unified && std::ranges::count(controllers, controller) == 0) continue;
    groups.push_back({root / "sys/fs/cgroup" / (unified ? "" : controller), unified});
    for (const fs::path& part : fs::path(fields[2]).relative_path()) {
      groups.push_back({groups.back().directory / part, unified});
    }
  }
  return groups;
}

}  // namespace

MemoryLimits ReadMemoryLimits(const fs::path& root) {
  MemoryLimits limits;
  const Words machine = ReadWords(root / "proc/meminfo");
  if (const auto kib = NumberAfter(machine, "MemTotal:")) limits.total = *kib * 1024;
  if (const auto kib = NumberAfter(machine, "MemAvailable:")) limits.available = *kib * 1024;
  for (const auto& [directory, unified] : GroupsFor(root, "memory")) {
    const auto limit =
        NumberAt(ReadWords(directory / (unified ? "memory.max" : "memory.limit_in_bytes")), 0);
    if (!limit) continue;
    uint64_t used =
        NumberAt(ReadWords(directory / (unified ? "memory.current" : "memory.usage_in_bytes")), 0)
            .value_or(0);
    const Words statistics = ReadWords(directory / "memory.stat");
    for (const std::string cache : {"active_file", "inactive_file"}) {
      used -=
          std::min(used, NumberAfter(statistics, unified ? cache : "total_" + cache).value_or(0));
    }
    limits.total = std::min(limits.total, *limit);
    limits.available = std::min(limits.available, *limit - std::min(*limit, used));
  }
  return limits;
}

uint64_t ReadCpuQuota(const fs::path& root) {
  uint64_t cores = UINT64_MAX;
  for (const auto& [directory, unified] : GroupsFor(root, "cpu")) {
    const Words setting = ReadWords(directory / (unified ? "cpu.max" : "cpu.cfs_quota_us"));
    const uint64_t quota = NumberAt(setting, 0).value_or(0);
    const uint64_t period =
        (unified ? NumberAt(setting, 1) : NumberAt(ReadWords(directory / "cpu.cfs_period_us"), 0))
            .value_or(0);
    if (quota != 0 && period != 0) cores = std::min(cores, (quota + period - 1) / period);
  }
  return cores;
}

uint64_t ShareOfQuota(uint64_t quota, uint64_t cores, uint64_t all_cores) {
  return std::max<uint64_t>(std::min(quota, all_cores) * cores / all_cores, 1);
}

}  // namespace shunter::cpu
