#pragma once

#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/config/settings.h"

namespace shunter::api {

// The configuration file, parsed. Its errors name the file, the line and the key.
class ConfigFile {
 public:
  struct Section {
    // Empty for the top level, and for one of an array.
    std::string name;
    const toml::table* table = nullptr;
    // As the file spells it: "tenants.alice".
    std::string path;
  };

  // Checks the syntax and the version.
  static absl::StatusOr<ConfigFile> Read(const std::filesystem::path& path);

  Section top() const { return {.table = &top_}; }
  // Each [KEY.NAME], by name.
  absl::StatusOr<std::vector<Section>> Named(const std::string& key) const;
  // Each [[KEY]], in order.
  absl::StatusOr<std::vector<Section>> Listed(const std::string& key) const;

  // Gives each key's value to the option of that name, and notes its place in `origins`. A flag
  // takes a boolean, and an option that can be repeated takes an array too. By type name, N,
  // PERCENT and SECONDS take a number, SIZE a number or a string, and the rest strings. PATH, DIR
  // and FILE are relative to the file's folder.
  absl::Status Apply(const Section& section, CLI::App& options, Origins& origins) const;

  // `FILE:LINE: path`.
  std::string Where(const Section& section) const;

 private:
  std::string Where(const toml::source_region& source, const std::string& key) const;
  absl::StatusOr<std::string> TextOf(const toml::node& value, const CLI::Option& option) const;
  absl::Status Set(const toml::node& value, CLI::Option& option) const;

  std::filesystem::path path_;
  toml::table top_;
};

}  // namespace shunter::api
