#pragma once

#include <filesystem>

#include "server/serving/model.h"
#include "server/serving/watch.h"

namespace shunter::serving {

// Runs the samples of model_warmup, `rounds` times over, and waits for them. `folder` is the
// model's.
absl::Status WarmUp(Model& model, const std::filesystem::path& folder, size_t rounds, Watch& watch);

}  // namespace shunter::serving
