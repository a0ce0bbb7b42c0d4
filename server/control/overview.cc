#include "server/control/overview.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "server/control/activity.h"
#include "server/control/stalls.h"
#include "server/control/survey.h"

namespace shunter::control {
namespace {

using Document = nlohmann::json;

// However many watch, the workers are asked no more often.
constexpr Duration kOverviewIsFresh = std::chrono::milliseconds(200);
constexpr Duration kPatienceForQueues = std::chrono::milliseconds(250);
// Listing more would hold a worker up.
constexpr uint64_t kLongestListedBacklog = 4096;

double InSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

// Of a device, a tenant or a model.
struct WorkTotals {
  void Add(const ipc::TenantTally& tenant) {
    for (size_t code = 0; code < tenant.finished.size(); ++code) {
      const uint64_t count = tenant.finished[code].get();
      finished += count;
      if (code != 0) failed += count;
    }
    const uint64_t running = tenant.running.get();
    pending += std::max(tenant.unfinished.get(), running) - running;
    for (const ipc::Count& bucket : tenant.execute.buckets) timed += bucket.get();
    wait += tenant.wait.sum.get();
    queue += tenant.queue.sum.get();
    execute += tenant.execute.sum.get();
  }

  void Add(const ipc::ModuleTally& module) {
    finished += module.finished.get();
    failed += module.failed.get();
    pending += module.pending.get();
    timed += module.timed.get();
    wait += module.wait.get();
    queue += module.queue.get();
    execute += module.execute.get();
  }

  Document ToRow(const std::string& id) const {
    return {{"id", id},
            {"finished", finished},
            {"failed", failed},
            {"pending", pending},
            {"timed", timed},
            {"wait_seconds", wait / 1e9},
            {"queue_seconds", queue / 1e9},
            {"execute_seconds", execute / 1e9}};
  }

  uint64_t finished = 0, failed = 0, pending = 0, timed = 0, wait = 0, queue = 0, execute = 0;
};

Document DescribeDevice(const DeviceSurvey& seen, const GpuWatch::Readings& gpus) {
  const Device& device = *seen.device;
  WorkTotals totals;
  if (seen.tally != nullptr) {
    for (const ipc::TenantTally& tenant : seen.tally->tenants()) totals.Add(tenant);
  }
  Document row = totals.ToRow(device.name());
  const ipc::DeviceTally* tally = seen.tally != nullptr ? &seen.tally->device() : nullptr;
  row.update({{"description", device.description().description()},
              {"ready", seen.ready},
              {"restarts", device.restarts()},
              {"busy_seconds", InSeconds(device.ReadBusyTime())},
              {"memory_bytes", tally != nullptr ? tally->memory_bytes.get() : 0},
              {"memory_limit_bytes", tally != nullptr ? tally->memory_limit.get() : 0}});
  if (const auto found = gpus.find(device.description().uuid()); found != gpus.end()) {
    // NaN is written as null.
    row["gpu_utilization"] = found->second.utilization;
    row["gpu_watts"] = found->second.power_watts;
    row["gpu_celsius"] = found->second.temperature_celsius;
  }
  return row;
}

std::vector<Document> DescribeTenants(const Survey& survey, const Admission& admission) {
  struct Use {
    WorkTotals totals;
    uint64_t device_time = 0;
    uint64_t memory_bytes = 0;
  };
  std::map<uint32_t, Use> uses;
  for (const DeviceSurvey& seen : survey.devices) {
    if (seen.tally == nullptr) continue;
    for (uint32_t number = 0; number < seen.tally->tenants().size(); ++number) {
      const ipc::TenantTally& tenant = seen.tally->tenants()[number];
      if (!tenant.used()) continue;
      Use& use = uses[number];
      use.totals.Add(tenant);
      use.device_time += tenant.device_time.get();
      use.memory_bytes += tenant.memory_bytes.get();
    }
  }
  std::vector<Document> rows;
  for (const auto& [number, use] : uses) {
    Document& row = rows.emplace_back(use.totals.ToRow(admission.tenant(number).name));
    row["busy_seconds"] = use.device_time / 1e9;
    row["memory_bytes"] = use.memory_bytes;
  }
  return rows;
}

std::vector<Document> DescribeModels(const Survey& survey) {
  std::vector<Document> rows;
  for (const auto& [module, names] : survey.modules) {
    WorkTotals totals;
    std::vector<std::string> devices;
    bool quarantined = false;
    for (const DeviceSurvey& seen : survey.devices) {
      quarantined = quarantined || !seen.device->CheckAdmits(*module).ok();
      const ipc::ModuleTally* tally = seen.Find(*module);
      if (tally == nullptr) continue;
      totals.Add(*tally);
      devices.push_back(seen.device->name());
    }
    Document& row = rows.emplace_back(totals.ToRow(std::to_string(module->key())));
    row.update({{"name", Printable(names.empty() ? module->file().manifest().name() : names[0])},
                {"published", !names.empty()},
                {"quarantined", quarantined},
                {"size_bytes", module->file().size()},
                {"devices", devices}});
  }
  return rows;
}

// A queue's unfinished work.
struct Backlog {
  uint64_t depth = 0;
  std::string device;
  internal::Activity::Submission head;
};

// `unlisted` gets the devices whose workers have not said.
std::map<uint64_t, Backlog> ListBacklogs(const Survey& survey, std::set<std::string>& unlisted) {
  std::vector<DeviceActivity> asked;
  for (const DeviceSurvey& seen : survey.devices) {
    const absl::StatusOr<Link> link = seen.device->link();
    if (link.ok() && link->worker->inquiries < 2 && seen.unanswered <= kLongestListedBacklog) {
      asked.push_back({seen.device->name(), link->worker});
    } else {
      unlisted.insert(seen.device->name());
    }
  }
  internal::Request request;
  request.set_list_unfinished(true);
  AskWorkers(request, kPatienceForQueues, asked);
  std::map<uint64_t, Backlog> backlogs;
  for (const DeviceActivity& device : asked) {
    if (!device.status.ok()) unlisted.insert(device.device);
    for (const internal::Activity::Submission& submission : device.activity.submissions()) {
      Backlog& backlog = backlogs[submission.queue()];
      if (++backlog.depth == 1) backlog = {1, device.device, submission};
    }
  }
  return backlogs;
}

void DescribeBacklog(const Backlog& backlog, Document& row) {
  const internal::Activity::Submission& head = backlog.head;
  const double now = InSeconds(Clock::now().time_since_epoch());
  const bool blocked = head.started() != 0 ? !head.blocked_on().empty() : head.waits_size() > 0;
  row.update({{"device", backlog.device},
              {"depth", backlog.depth},
              {"head", Printable(head.label())},
              {"state", blocked               ? "waiting"
                        : head.started() != 0 ? "running"
                                              : "queued"},
              {"age_seconds", std::max(0.0, now - head.submitted() / 1e9)}});
}

void DescribeSessions(const std::vector<std::shared_ptr<Session>>& sessions, const Survey& survey,
                      const Admission& admission, std::vector<Document>& clients,
                      std::vector<Document>& queues) {
  std::set<std::string> unlisted;
  const std::map<uint64_t, Backlog> backlogs = ListBacklogs(survey, unlisted);
  for (const std::shared_ptr<Session>& session : sessions) {
    const Session::Summary summary = session->Summarize();
    clients.push_back({{"id", std::to_string(session->label().number)},
                       {"name", session->label().name},
                       {"tenant", admission.tenant(session->tenant()).name},
                       {"local", summary.local},
                       {"queues", summary.queues.size()},
                       {"memory_bytes", summary.buffer_bytes},
                       {"finished", summary.finished},
                       {"failed", summary.failed}});
    size_t idle = 0;
    for (const auto& [handle, device, priority] : summary.queues) {
      const auto backlog = backlogs.find(handle);
      if (backlog == backlogs.end() && ++idle > Overview::kMaxRows) continue;
      Document& row =
          queues.emplace_back(Document{{"id", std::to_string(handle)},
                                       {"client", session->label().name},
                                       {"device", device},
                                       {"priority", priority},
                                       {"depth", 0},
                                       {"state", unlisted.contains(device) ? "unknown" : "idle"}});
      if (backlog != backlogs.end()) DescribeBacklog(backlog->second, row);
    }
    for (const uint64_t handle : summary.released_queues) {
      const auto backlog = backlogs.find(handle);
      if (backlog == backlogs.end()) continue;
      DescribeBacklog(backlog->second,
                      queues.emplace_back(Document{{"id", std::to_string(handle)},
                                                   {"client", session->label().name},
                                                   {"priority", nullptr}}));
    }
  }
}

// Adds the rows that have the most of `key`, in a steady order.
void AddBusiest(const char* name, std::vector<Document> rows, const char* key, Document& overview) {
  if (rows.size() > Overview::kMaxRows) {
    overview["left_out"][name] = rows.size() - Overview::kMaxRows;
    std::ranges::stable_sort(rows, std::greater(),
                             [key](const Document& row) { return row[key].get<uint64_t>(); });
    rows.resize(Overview::kMaxRows);
  }
  overview[name] = std::move(rows);
}

}  // namespace

std::string Overview::Read() {
  const std::lock_guard lock(mutex_);
  if (Clock::now() >= fresh_until_) {
    latest_ = Write();
    fresh_until_ = Clock::now() + kOverviewIsFresh;
  }
  return latest_;
}

void Overview::ReadLater(std::function<void(std::string)> done) {
  thread_.Post([this, done = std::move(done)] { done(Read()); });
}

std::string Overview::Write() const {
  const GpuWatch::Readings gpus =
      gpus_ ? gpus_->Read(services_.supervisor.ListGpus()) : GpuWatch::Readings();
  const Survey survey = Survey::Take(services_);
  Document overview = {{"version", 1},
                       {"domain", domain_},
                       {"uptime_seconds", InSeconds(Clock::now() - started_)},
                       {"ready", services_.supervisor.ready()},
                       {"stalled_waits", services_.stalls.stalled()},
                       {"left_out", Document::object()}};
  for (const DeviceSurvey& seen : survey.devices) {
    overview["devices"].push_back(DescribeDevice(seen, gpus));
  }
  AddBusiest("tenants", DescribeTenants(survey, services_.admission), "finished", overview);
  AddBusiest("models", DescribeModels(survey), "finished", overview);

  std::vector<std::shared_ptr<Session>> sessions = list_sessions_();
  std::ranges::sort(sessions, {}, [](const auto& session) { return session->label().number; });
  std::vector<Document> clients;
  std::vector<Document> queues;
  DescribeSessions(sessions, survey, services_.admission, clients, queues);
  AddBusiest("clients", std::move(clients), "finished", overview);
  AddBusiest("queues", std::move(queues), "depth", overview);
  return overview.dump(-1, ' ', true, Document::error_handler_t::replace);
}

}  // namespace shunter::control
