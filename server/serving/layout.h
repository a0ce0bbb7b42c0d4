// Where things are in a model repository:
//
//   NAME/config.pbtxt           optional
//   NAME/VERSION/model.onnx     or model.shunt; model.onnx may be a folder that holds model.onnx
//   NAME/model.onnx             version 1, if there are no numbered folders
//   NAME.onnx, NAME.shunt       version 1, with no configuration
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "inference/model_config.pb.h"
#include "server/serving/watch.h"

namespace shunter::serving {

// A model's folder or bare file. More than one is a mistake.
using Sources = std::vector<std::filesystem::path>;

// By name.
absl::StatusOr<std::map<std::string, Sources>> FindModels(
    const std::vector<std::filesystem::path>& directories);

absl::StatusOr<inference::ModelConfig> ReadConfig(const std::filesystem::path& source,
                                                  Watch& watch);

// The versions that the policy chooses, each with its folder or bare file.
absl::StatusOr<std::map<int64_t, std::filesystem::path>> FindVersions(
    const std::filesystem::path& source, const inference::ModelVersionPolicy& policy, Watch& watch);

absl::StatusOr<std::filesystem::path> FindModelFile(const std::filesystem::path& version,
                                                    const inference::ModelConfig& config,
                                                    Watch& watch);

// `folder`/`name`, for a name from a configuration. `setting` names it if it would lead elsewhere.
absl::StatusOr<std::filesystem::path> Within(const std::filesystem::path& folder,
                                             const std::string& name, const char* setting);

}  // namespace shunter::serving
