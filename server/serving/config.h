// Checks a model's configuration, and fills in what it leaves out.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/module/entry_point.h"
#include "server/serving/model.h"

namespace shunter::serving {

// The settings that have no effect, such as "optimization" or "input.optional".
std::vector<std::string> ListIgnored(const inference::ModelConfig& config);

// The checks that need no model.
absl::Status CheckConfig(const inference::ModelConfig& config);

// Completes the profile's checked configuration from the entry point, or says where they disagree.
// Settings that turn out to have no effect go into `ignored`.
absl::Status CompleteProfile(const module::EntryPoint& entry_point, Profile& profile,
                             std::vector<std::string>& ignored);

}  // namespace shunter::serving
