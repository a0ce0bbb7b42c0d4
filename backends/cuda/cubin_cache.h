#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

namespace shunter::cuda {

// What NVRTC has compiled, so that a device's next worker need not. Thread-safe.
//
// Each file is a line with the format's version and a checksum, and then the cubin. One that does
// not check out is ignored.
class CubinCache {
 public:
  // With an empty `directory`, it keeps nothing.
  explicit CubinCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  // `recipe` has all that the cubin depends on.
  std::optional<std::string> Find(std::string_view recipe) const;
  absl::Status Keep(std::string_view recipe, std::string_view cubin) const;

 private:
  std::filesystem::path PathOf(std::string_view recipe) const;

  const std::filesystem::path directory_;
};

}  // namespace shunter::cuda
