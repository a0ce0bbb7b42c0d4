#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/serving/model.h"

namespace shunter::control {
class Daemon;
class StoredModule;
}  // namespace shunter::control

namespace shunter::serving {

class Repository;

struct RepositoryOptions {
  enum class Mode { kPoll, kNone, kExplicit };

  std::vector<std::filesystem::path> directories;
  Mode mode = Mode::kPoll;
  // In explicit mode, the models to start with. "*" is all.
  std::vector<std::string> initial;
};

// Everything that KServe's clients can call: the repository's models, and the modules that were
// loaded through the native API. Thread-safe.
class Models {
 public:
  using Done = std::function<void(const absl::Status&)>;

  explicit Models(control::Daemon& daemon);
  ~Models();

  // Fails if a directory cannot be read. Otherwise the models load on another thread, and the
  // daemon is not ready until each has been tried.
  absl::Status Start(RepositoryOptions options);
  bool started() const;
  // Loads nothing more. Stop the daemon first: that drains the loads that clients have asked for,
  // and ends one that is then under way.
  void Stop();

  // As Find, but also fails if a quarantine refuses the model's calls.
  absl::Status CheckReady(std::string_view name, std::string_view version);

  // An empty version is the highest. A module is version 1 of NAME, and of NAME:ENTRY_POINT.
  // NOT_FOUND, or UNAVAILABLE with the reason if the repository has it and it is not serving.
  absl::StatusOr<std::shared_ptr<Model>> Find(std::string_view name, std::string_view version);
  // Those that are serving, by rising version. An empty name lists every model's.
  std::vector<std::shared_ptr<Model>> List(std::string_view name);
  // Every version that is serving or has failed, and every model that is not loaded. Reads the
  // disk.
  inference::RepositoryIndexResponse Index();

  // Reads the model from the repository again, with `config` in place of its config.pbtxt if given.
  // `done` is called, perhaps on another thread, once it serves or has failed.
  void Load(std::string name, std::optional<inference::ModelConfig> config, Done done);
  // Polling leaves it unloaded until the next Load. `dependents` also unloads an ensemble's steps.
  void Unload(std::string name, bool dependents, Done done);

 private:
  struct Adapted {
    uint64_t key = 0;
    std::weak_ptr<control::StoredModule> module;
    std::shared_ptr<Profile> profile;
  };

  absl::StatusOr<std::shared_ptr<Model>> Adapt(std::string_view name);

  control::Daemon& daemon_;
  std::mutex mutex_;
  std::map<std::string, Adapted, std::less<>> adapted_;
  const std::unique_ptr<Repository> repository_;
};

}  // namespace shunter::serving
