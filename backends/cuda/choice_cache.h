#pragma once

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace shunter::cuda {

// Which candidate won for each problem, kept in a file that workers share.
//
// The file is a line that names its version, then one line per problem: a checksum, the key, the
// time and the name, parted by tabs. Whatever does not check out is ignored.
class ChoiceCache {
 public:
  static constexpr size_t kMostChoices = 32768;

  struct Choice {
    std::string name;
    double microseconds = 0;
  };

  // With an empty `directory`, choices are kept in memory only.
  ChoiceCache(const std::filesystem::path& directory, const std::string& card);

  std::optional<Choice> Find(const std::string& key) const;
  // When the cache is full, another choice makes way.
  void Insert(const std::string& key, Choice choice);

  // Adds what other workers have saved.
  void Load();
  // Writes the file, if anything has been inserted since it was last written.
  absl::Status Save();

 private:
  std::filesystem::path path_;
  std::map<std::string, Choice> choices_;
  bool changed_ = false;
};

}  // namespace shunter::cuda
