#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "base/log/log.h"
#include "server/control/overview.h"
#include "server/control/sequences.h"
#include "server/control/session.h"
#include "server/control/stalls.h"
#include "server/control/tenant.h"
#include "server/control/tracer.h"

namespace shunter::control {

struct DaemonOptions {
  std::filesystem::path state_directory;
  // The entries of --devices.
  std::vector<std::string> targets;
  bool plain_replay = false;
  v1::DebugMode debug = v1::NO_DEBUGGING;
  // For each device. Zero means none.
  uint64_t memory_budget = 0;
  // These five are as in internal::Start.
  bool no_priorities = false;
  uint32_t reserved_percent = 0;
  uint32_t max_unfinished = 0;
  bool no_sandbox = false;
  std::vector<std::filesystem::path> readable_paths;
  // A worker is killed if one piece of its work has been on the device for this long. Zero means
  // never.
  Duration watchdog = {};
  // How long Stop lets work that has been accepted go on.
  Duration drain = std::chrono::seconds(5);
  // A tenant's number is its place here. There is at least one.
  std::vector<TenantSettings> tenants = {TenantSettings()};
  // The trust domain, for logs and metrics. Each has a Daemon of its own. Empty for the default.
  std::string domain;
  // Workers count and time nothing.
  bool no_worker_metrics = false;
  // Shared by all domains. May be null.
  std::shared_ptr<GpuWatch> gpus;
  log::Format log_format = log::Format::kText;
  log::Level log_level = log::Level::kInfo;
};

// The front, less its protocols: it puts the parts together and keeps the sessions. Thread-safe.
class Daemon {
 public:
  // Opens the store and starts the workers.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const DaemonOptions& options);

  Daemon(Store store, const DaemonOptions& options)
      : drain_(options.drain),
        admission_(options.tenants),
        catalog_(std::move(store), supervisor_),
        overview_(services(), options.domain, options.gpus, [this] { return ListSessions(); }) {}
  ~Daemon() { supervisor_.Stop(); }

  Services services() {
    return {supervisor_, catalog_,   handles_, metrics_,  copiers_,
            relays_,     sequences_, stalls_,  admission_};
  }
  Supervisor& supervisor() { return supervisor_; }
  Tracer& tracer() { return tracer_; }
  Overview& overview() { return overview_; }

  absl::StatusOr<std::shared_ptr<Session>> OpenSession(std::string_view client_name,
                                                       uint32_t tenant = 0);
  absl::StatusOr<std::shared_ptr<Session>> FindSession(const std::string& token) const;
  // The session that has made a grant's token.
  absl::StatusOr<std::shared_ptr<Session>> FindGranter(const std::string& token) const;
  void EndSession(Session& session);

  std::string RenderMetrics();

  // Goes unready, refuses new sessions and calls, and lets the work that it has accepted end, for
  // up to DaemonOptions::drain. Then it ends the sessions and stops the workers.
  void Stop();
  // Ends that wait at once, whether or not it has begun.
  void Hurry() { hurried_ = true; }

 private:
  std::vector<std::shared_ptr<Session>> ListSessions() const;
  bool HasWork() const;

  const Duration drain_;
  std::atomic<bool> hurried_ = false;
  Admission admission_;
  Metrics metrics_;
  Handles handles_;
  Relays relays_;
  Sequences sequences_;
  Supervisor supervisor_;
  Catalog catalog_;

  mutable std::mutex mutex_;
  bool stopping_ = false;
  absl::flat_hash_map<std::string, std::shared_ptr<Session>> sessions_;
  absl::flat_hash_map<std::string, std::weak_ptr<Session>> sessions_by_id_;
  // By tenant.
  absl::flat_hash_map<uint32_t, uint32_t> session_counts_;
  Stalls stalls_{supervisor_, [this] { return ListSessions(); }};
  Tracer tracer_{supervisor_};
  TaskRunner copiers_{2};
  std::atomic<uint64_t> last_session_ = 0;
  Overview overview_;
};

}  // namespace shunter::control
