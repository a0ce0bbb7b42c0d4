#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "server/control/daemon.h"
#include "server/serving/layout.h"
#include "server/serving/loader.h"
#include "server/serving/models.h"

namespace shunter::serving {

// Keeps what is serving in step with the repository's folders. One thread does all the reading and
// loading, and then publishes the result, so requests never wait for it. A load that fails leaves
// what was serving. Thread-safe.
class Repository {
 public:
  struct State {
    std::map<int64_t, std::shared_ptr<Model>> serving;
    // By version. One with no version is the whole model's.
    std::map<std::optional<int64_t>, absl::Status> failures;
  };

  // `find` is for the steps of ensembles.
  Repository(control::Daemon& daemon, FindModel find) : daemon_(daemon), find_(std::move(find)) {}
  ~Repository();

  // These are as in Models.
  absl::Status Start(RepositoryOptions options);
  bool started() const { return started_; }
  void Stop();
  void Load(std::string name, std::optional<inference::ModelConfig> config, Models::Done done);
  void Unload(std::string name, bool dependents, Models::Done done);

  // Null if it has never been tried.
  std::shared_ptr<const State> Find(std::string_view name) const;
  // With `from_disk`, those that have never been tried too, each with an empty state.
  std::map<std::string, std::shared_ptr<const State>> List(bool from_disk) const;

 private:
  struct Loaded {
    Version version;
    // What it was made from.
    std::string config;
    Watch watch;
  };

  struct Entry {
    Sources sources;
    // In place of config.pbtxt.
    std::optional<inference::ModelConfig> config;
    bool unloaded = false;
    std::map<int64_t, Loaded> versions;
    std::map<std::optional<int64_t>, absl::Status> failures;

    // All that the last attempt looked at.
    Watch watch;
    // How that looked at the last poll, if it had changed. A change is taken up once it stops.
    std::optional<std::pair<Sources, Watch::Stamps>> changing;
    // Attempts left for a failure that may pass.
    int retries = 0;
    // An ensemble that does not fit its steps. Checking it again costs nothing.
    bool awaits_steps = false;
  };

  void Post(std::function<absl::Status()> task, Models::Done done);

  // The rest runs on the thread.
  void Run();
  void LoadInitial();
  void Poll();
  bool IsDue(Entry& entry, const Sources& sources);
  absl::Status LoadByName(const std::string& name, std::optional<inference::ModelConfig> config);
  absl::Status UnloadByName(const std::string& name, bool dependents);
  // Returns the first failure. `requested` is a client's wish, which extends to an ensemble's
  // steps.
  absl::Status Update(const std::string& name, Entry& entry, bool requested = false);
  absl::Status UpdateVersions(const std::string& name, Entry& entry, bool requested);
  absl::Status UpdateVersion(const VersionSource& source, Entry& entry);
  void LoadSteps(const inference::ModelConfig& config, bool requested);
  bool IsStep(const std::string& name) const;
  void Publish(const std::string& name, const Entry* entry);

  control::Daemon& daemon_;
  const FindModel find_;
  RepositoryOptions options_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> stopping_ = false;

  // As last listed.
  std::map<std::string, Sources> on_disk_;
  absl::Status listing_;
  std::map<std::string, Entry> entries_;
  // The ensembles whose steps are being loaded.
  std::set<std::string> updating_;
  // The steps that a client's load has already gone through.
  std::set<std::string> refreshed_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<absl::Status()>, Models::Done>> tasks_;
  std::map<std::string, std::shared_ptr<const State>, std::less<>> published_;
  std::thread thread_;
};

}  // namespace shunter::serving
