#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "server/serving/model.h"
#include "server/serving/watch.h"

namespace shunter::serving {

// Runs the samples of model_warmup, on each of the devices, and waits for them. `folder` is the
// model's.
absl::Status WarmUp(Model& model, const std::filesystem::path& folder,
                    std::span<const std::string> devices, Watch& watch);

}  // namespace shunter::serving
