#include "backends/cuda/cubin_cache.h"

#include <cstdint>
#include <functional>

#include "absl/strings/str_cat.h"
#include "base/file.h"

namespace shunter::cuda {
namespace {

constexpr uint64_t kLargestCubinFile = uint64_t{64} << 20;

std::string FirstLineFor(std::string_view recipe, std::string_view cubin) {
  const std::hash<std::string_view> hash;
  return absl::StrCat("shunter cubin 1 ", hash(recipe), " ", hash(cubin), "\n");
}

}  // namespace

std::filesystem::path CubinCache::PathOf(std::string_view recipe) const {
  return directory_ /
         absl::StrCat("cuda-kernel-", absl::Hex(std::hash<std::string_view>()(recipe)), ".bin");
}

std::optional<std::string> CubinCache::Find(std::string_view recipe) const {
  if (directory_.empty()) return std::nullopt;
  const std::string contents = ReadFile(PathOf(recipe), kLargestCubinFile).value_or("");
  const size_t line = contents.find('\n');
  if (line == std::string::npos) return std::nullopt;
  std::string cubin = contents.substr(line + 1);
  if (!contents.starts_with(FirstLineFor(recipe, cubin))) return std::nullopt;
  return cubin;
}

absl::Status CubinCache::Keep(std::string_view recipe, std::string_view cubin) const {
  if (directory_.empty()) return absl::OkStatus();
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  return WriteFileAtomically(PathOf(recipe), FirstLineFor(recipe, cubin).append(cubin));
}

}  // namespace shunter::cuda
