#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace shunter::serving {

// Sorted, and without those that start with a dot.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::filesystem::path& folder);

// Reads files, and remembers how each looked beforehand, even one that was absent. So it can tell
// whether anything that a load depended on has changed since.
class Watch {
 public:
  using Stamps = std::map<std::filesystem::path, std::string>;

  enum class Kind { kAbsent, kFile, kFolder };

  Kind Look(const std::filesystem::path& path);
  absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder);
  absl::StatusOr<UniqueFd> Open(const std::filesystem::path& file);
  // Into memory, since a mapping would fault if the file shrank.
  absl::StatusOr<std::string> Read(const std::filesystem::path& file, uint64_t max_size);

  void Include(const Watch& other);

  // How the same paths look now.
  Stamps Sample() const;
  const Stamps& stamps() const { return stamps_; }
  bool Changed() const { return Sample() != stamps_; }

 private:
  Stamps stamps_;
};

}  // namespace shunter::serving
