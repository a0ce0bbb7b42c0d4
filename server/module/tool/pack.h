// `shunter pack`: from a text manifest and the files that it names to a module.
#pragma once

#include <filesystem>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace shunter::module {

struct PackOptions {
  std::filesystem::path manifest;
  std::filesystem::path output;
  // None means every target that can be built here.
  std::vector<std::string> targets;
  std::vector<std::string> cuda_architectures = {"sm_80", "sm_90"};
};

// On failure the output is left as it was. Says on `notes` what it left out, warned of and wrote.
absl::Status Pack(const PackOptions& options, std::ostream& notes);

}  // namespace shunter::module
