#include "server/serving/layout.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/onnx_signature.h"
#include "server/module/text_format.h"
#include "server/serving/limits.h"

namespace shunter::serving {
namespace {

namespace fs = std::filesystem;
using module::Invalid;
using Kind = Watch::Kind;

// It must be able to travel in a request.
bool IsUsableName(const std::string& name) {
  return google::protobuf::internal::IsStructurallyValidUTF8(name) &&
         std::ranges::none_of(name, absl::ascii_iscntrl);
}

}  // namespace

absl::StatusOr<std::map<std::string, Sources>> FindModels(
    const std::vector<fs::path>& directories) {
  std::map<std::string, Sources> models;
  for (const fs::path& directory : directories) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(directory));
    for (const std::string& name : names) {
      const fs::path path = directory / name;
      if (!IsUsableName(name) || name == "lost+found") continue;
      if (std::error_code ignored; fs::is_directory(path, ignored)) {
        models[name].push_back(path);
      } else if (path.extension() == ".onnx" || path.extension() == ".shunt") {
        models[path.stem()].push_back(path);
      }
    }
  }
  if (models.size() <= kMaxModels) return models;
  return Invalid("the repository has ", models.size(), " models; the limit is ", kMaxModels);
}

absl::StatusOr<inference::ModelConfig> ReadConfig(const fs::path& source, Watch& watch) {
  constexpr const char* kName = "config.pbtxt";
  inference::ModelConfig config;
  if (watch.Look(source / kName) == Kind::kAbsent) return config;
  ASSIGN_OR_RETURN(std::string contents, watch.Read(source / kName, kMaxConfigBytes));
  const absl::StatusOr<std::string> text = module::ToPlainText(std::move(contents));
  if (!text.ok()) return WithContext(text.status(), kName);
  RETURN_IF_ERROR(module::ParseText(*text, kName, config));
  // The text format lets any bytes into a string, and a client could not parse them.
  if (!inference::ModelConfig().ParseFromString(config.SerializeAsString())) {
    return Invalid(kName, ": a string is not UTF-8");
  }
  return config;
}

absl::StatusOr<std::map<int64_t, fs::path>> FindVersions(
    const fs::path& source, const inference::ModelVersionPolicy& policy, Watch& watch) {
  std::map<int64_t, fs::path> versions;
  if (watch.Look(source) == Kind::kFolder) {
    ASSIGN_OR_RETURN(const std::vector<std::string> names, watch.List(source));
    for (const std::string& name : names) {
      const std::optional<int64_t> number = module::FixedExtent(name);
      if (std::error_code ignored;
          number && absl::StrCat(*number) == name && fs::is_directory(source / name, ignored)) {
        versions[*number] = source / name;
      }
    }
  }
  if (versions.empty()) versions[1] = source;
  if (policy.has_specific()) {
    const auto& listed = policy.specific().versions();
    std::erase_if(versions,
                  [&](const auto& one) { return std::ranges::count(listed, one.first) == 0; });
    // One that is missing fails by itself.
    for (const int64_t number : listed) versions.try_emplace(number, source / absl::StrCat(number));
    if (versions.empty()) return Invalid("version_policy lists no version");
  } else if (!policy.has_all()) {
    const size_t count = std::max(policy.latest().num_versions(), 1U);
    while (versions.size() > count) versions.erase(versions.begin());
  }
  if (versions.size() <= kMaxVersions) return versions;
  return Invalid("version_policy chooses ", versions.size(), " versions; the limit is ",
                 kMaxVersions);
}

absl::StatusOr<fs::path> FindModelFile(const fs::path& version,
                                       const inference::ModelConfig& config, Watch& watch) {
  if (std::error_code ignored; fs::is_regular_file(version, ignored)) return version;
  std::vector<std::string> names = {"model.shunt", "model.onnx"};
  if (!config.default_model_filename().empty()) names = {config.default_model_filename()};
  // An ONNX file beside another backend's model may be only a part of it.
  const std::string& backend = config.backend().empty() ? config.platform() : config.backend();
  if (!backend.empty() && !backend.starts_with("onnxruntime") && backend != "shunter") {
    if (watch.Look(version / "model.shunt") == Kind::kFile) return version / "model.shunt";
    return Invalid("there is no ", Quote(backend),
                   " backend; export the model to ONNX, or compile it to model.shunt");
  }
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(const fs::path path, Within(version, name, "default_model_filename"));
    const Kind kind = watch.Look(path);
    if (kind != Kind::kAbsent) return kind == Kind::kFolder ? path / "model.onnx" : path;
  }
  return Invalid(Quote(version.native()), " has no ",
                 names.size() == 1 ? Quote(names.front()) : "model.onnx or model.shunt");
}

absl::StatusOr<fs::path> Within(const fs::path& folder, const std::string& name,
                                const char* setting) {
  const fs::path path = fs::path(name).lexically_normal();
  if (path.empty() || path.is_absolute() || *path.begin() == ".." ||
      name.find('\0') != std::string::npos) {
    return Invalid(setting, " is ", Quote(name), ", which does not lie within the model's folder");
  }
  return folder / path;
}

}  // namespace shunter::serving
