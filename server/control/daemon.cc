#include "server/control/daemon.h"

#include <array>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

constexpr size_t kSessionIdLength = 16;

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
  auto daemon = std::make_unique<Daemon>(std::move(store));
  RETURN_IF_ERROR(daemon->supervisor_.Start(options.targets, start));
  RETURN_IF_ERROR(daemon->catalog_.Recover());
  return daemon;
}

absl::StatusOr<std::shared_ptr<Session>> Daemon::OpenSession(std::string_view client_name) {
  ASSIGN_OR_RETURN(const std::string token, NewSecret());
  ASSIGN_OR_RETURN(const std::string id, NewSecret());
  auto session = std::make_shared<Session>(services(), token, id.substr(0, kSessionIdLength));
  const std::lock_guard lock(mutex_);
  if (stopping_) return absl::UnavailableError("the daemon is shutting down");
  if (sessions_.size() >= kMaxSessions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the daemon has ", kMaxSessions, " sessions, which is the limit"));
  }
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
  sessions_.erase(session.token());
  sessions_by_id_.erase(session.id());
}

std::string Daemon::RenderMetrics() const {
  Metrics::Snapshot snapshot = {.modules = catalog_.size(),
                                .buffers = handles_.live(HandleKind::kBuffer),
                                .timelines = handles_.live(HandleKind::kTimeline),
                                .queues = handles_.live(HandleKind::kQueue),
                                .sequences = sequences_.size()};
  for (const auto& device : supervisor_.devices()) {
    Metrics::Snapshot::Device& seen = snapshot.devices.emplace_back();
    seen.name = device->name();
    seen.restarts = device->restarts();
    if (const absl::StatusOr<Link> link = device->link(); link.ok()) {
      seen.ready = true;
      seen.buffer_bytes = link->worker->buffer_bytes;
      seen.staging_bytes = link->staging->bytes();
      const Worker& worker = *link->worker;
      const int64_t requests =
          static_cast<int64_t>(worker.unanswered()) - worker.rings - worker.inquiries;
      seen.unanswered = std::max<int64_t>(requests, 0) + worker.ring_submissions;
    }
  }
  {
    const std::lock_guard lock(mutex_);
    snapshot.sessions = sessions_.size();
  }
  return metrics_.Render(snapshot);
}

void Daemon::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  const auto sessions = std::exchange(sessions_, {});
  lock.unlock();
  for (const auto& [token, session] : sessions) session->End();
  tracer_.Stop();
  supervisor_.Drain(std::chrono::seconds(5));
  supervisor_.Stop();
}

}  // namespace shunter::control
