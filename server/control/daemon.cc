#include "server/control/daemon.h"

#include <array>
#include <cerrno>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"
#include "server/control/scrape.h"

namespace shunter::control {
namespace {

constexpr size_t kSessionIdLength = 16;
constexpr size_t kLongestClientName = 64;
constexpr Duration kDrainPoll = std::chrono::milliseconds(10);
constexpr Duration kDrainPatience = std::chrono::milliseconds(250);

void DescribeTenant(const TenantSettings& settings, internal::Tenant& tenant) {
  tenant.set_name(settings.name);
  tenant.set_weight(settings.weight);
  tenant.set_max_unfinished(settings.max_unfinished);
  tenant.set_memory_bytes(settings.memory_bytes);
  tenant.set_max_priority(settings.max_priority);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonOptions& options) {
  ASSIGN_OR_RETURN(Store store, Store::Open(options.state_directory));
  internal::Start start;
  start.set_cache_directory(store.cache_directory());
  start.set_plain_replay(options.plain_replay);
  start.set_debug(options.debug);
  start.set_memory_budget(options.memory_budget);
  start.set_log_format(static_cast<int32_t>(options.log_format));
  start.set_log_level(static_cast<int32_t>(options.log_level));
  start.set_no_priorities(options.no_priorities);
  start.set_reserved_percent(options.reserved_percent);
  start.set_max_unfinished(options.max_unfinished);
  start.set_no_sandbox(options.no_sandbox);
  for (const auto& path : options.readable_paths) start.add_readable_paths(path);
  for (const TenantSettings& tenant : options.tenants) DescribeTenant(tenant, *start.add_tenants());
  auto daemon = std::make_unique<Daemon>(std::move(store), options);
  daemon->catalog_.SetTenants(options.tenants);
  if (options.no_worker_metrics) daemon->supervisor_.KeepNoTallies();
  RETURN_IF_ERROR(daemon->catalog_.Recover());
  const auto list_modules = [&catalog = daemon->catalog_] { return catalog.Modules(); };
  RETURN_IF_ERROR(
      daemon->supervisor_.Start(options.targets, start, {options.watchdog, list_modules}));
  return daemon;
}

absl::StatusOr<std::shared_ptr<Session>> Daemon::OpenSession(std::string_view client_name,
                                                             uint32_t tenant) {
  ASSIGN_OR_RETURN(const std::string token, NewSecret());
  ASSIGN_OR_RETURN(const std::string id, NewSecret());
  Session::Label label = {++last_session_, Printable(client_name.substr(0, kLongestClientName))};
  auto session = std::make_shared<Session>(services(), token, id.substr(0, kSessionIdLength),
                                           tenant, std::move(label));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(admission_.CheckOpen());
  const TenantSettings& settings = admission_.tenant(tenant);
  if (settings.max_sessions != 0 && session_counts_[tenant] >= settings.max_sessions) {
    return absl::ResourceExhaustedError(absl::StrCat("tenant ", Quote(settings.name), " has ",
                                                     settings.max_sessions,
                                                     " sessions, which is its limit"));
  }
  if (sessions_.size() >= kMaxSessions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the daemon has ", kMaxSessions, " sessions, which is the limit"));
  }
  ++session_counts_[tenant];
  sessions_.emplace(session->token(), session);
  sessions_by_id_.emplace(session->id(), session);
  log::Debug("opened a session for " + Quote(client_name));
  return session;
}

absl::StatusOr<std::shared_ptr<Session>> Daemon::FindSession(const std::string& token) const {
  const std::lock_guard lock(mutex_);
  if (stopping_) return absl::UnavailableError("the daemon is shutting down");
  if (const auto found = sessions_.find(token); found != sessions_.end()) return found->second;
  if (token.empty())
    return absl::InvalidArgumentError("this call needs a session; see OpenSession");
  return absl::NotFoundError("the session has ended, or was never opened on this daemon");
}

absl::StatusOr<std::shared_ptr<Session>> Daemon::FindGranter(const std::string& token) const {
  const std::lock_guard lock(mutex_);
  const auto found = sessions_by_id_.find(token.substr(0, kSessionIdLength));
  if (found == sessions_by_id_.end()) return Session::UnknownToken();
  if (std::shared_ptr<Session> session = found->second.lock()) return session;
  return Session::UnknownToken();
}

std::vector<std::shared_ptr<Session>> Daemon::ListSessions() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Session>> list;
  list.reserve(sessions_.size());
  for (const auto& [token, session] : sessions_) list.push_back(session);
  return list;
}

void Daemon::EndSession(Session& session) {
  session.End();
  const std::lock_guard lock(mutex_);
  session_counts_[session.tenant()] -= sessions_.erase(session.token());
  sessions_by_id_.erase(session.id());
}

std::string Daemon::RenderMetrics() {
  MetricsPage page;
  ScrapeDaemon(services(), ListSessions().size(), page);
  return metrics_.Render() + page.Render();
}

bool Daemon::HasWork() const {
  if (!admission_.empty()) return true;
  // Only the workers know what has come by clients' rings.
  std::vector<DeviceActivity> devices = ListWorkers(supervisor_);
  internal::Request request;
  request.set_list_unfinished(true);
  AskWorkers(request, kDrainPatience, devices);
  return std::ranges::any_of(devices, [](const DeviceActivity& device) {
    return absl::IsDeadlineExceeded(device.status) || device.activity.submissions_size() > 0 ||
           !device.worker->ListLoading().empty();
  });
}

void Daemon::Stop() {
  const Time deadline = Clock::now() + drain_;
  admission_.Close();
  supervisor_.Drain({});
  // From now on a client's next call comes to the front, which refuses it.
  internal::Request forget;
  forget.set_forget_references(catalog_.generation());
  for (const DeviceActivity& device : ListWorkers(supervisor_)) device.worker->Send(forget);
  tracer_.Stop();
  while (!hurried_ && Clock::now() < deadline && HasWork()) std::this_thread::sleep_for(kDrainPoll);

  std::unique_lock lock(mutex_);
  stopping_ = true;
  const auto sessions = std::exchange(sessions_, {});
  lock.unlock();
  for (const auto& [token, session] : sessions) session->End();
  // For the last completions to reach their clients.
  supervisor_.Drain(kDrainPatience);
  supervisor_.Stop();
}

}  // namespace shunter::control
