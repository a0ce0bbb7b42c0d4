#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "server/control/session.h"
#include "server/serving/ensemble.h"
#include "server/serving/watch.h"

namespace shunter::serving {

// One version of a repository's model, on its devices.
struct Version {
  std::shared_ptr<Model> model;
  // Null for an ensemble.
  std::shared_ptr<control::StoredModule> module;
  // An ensemble has one, with no name.
  std::vector<std::string> devices;
};

struct VersionSource {
  // Checked, and has the name.
  const inference::ModelConfig& config;
  int64_t number = 1;
  // The model's folder, and the version's folder or file.
  std::filesystem::path folder;
  std::filesystem::path path;
  const std::atomic<bool>& stopping;
};

// Blocks until it is done. Every file that it looks at goes into `watch`, whether or not it
// succeeds.
absl::StatusOr<Version> LoadVersion(const VersionSource& source, control::Services services,
                                    const FindModel& find, Watch& watch);

}  // namespace shunter::serving
