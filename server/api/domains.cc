#include "server/api/domains.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/status.h"
#include "server/api/merged_metrics.h"
#include "server/control/scrape.h"
#include "server/serving/triton_metrics.h"

namespace shunter::api {

Domains::~Domains() {
  for (Domain& domain : domains_) domain.daemon->supervisor().ListenForReadiness(nullptr);
}

absl::Status Domains::Start(const Plan& plan) {
  std::map<std::string, Caller> callers;
  for (const Plan::Domain& one : plan.domains) {
    const std::string& name = one.daemon.domain;
    if (!name.empty()) log::Info("starting the domain " + Quote(name));
    const absl::Status started = StartOne(one, plan.endpoint);
    RETURN_IF_ERROR(name.empty() ? started : WithContext(started, "domain " + Quote(name)));
    for (kserve::Endpoint& endpoint : domains_.back().endpoints) {
      const std::string& tenant = one.daemon.tenants[endpoint.tenant()].name;
      // The default domain is first, so it has the default tenant.
      callers.emplace(tenant, Caller{tenant, {}, &endpoint.daemon(), endpoint.tenant(), &endpoint});
    }
  }
  std::vector<Gate::Entry> entries;
  for (const Credential& credential : plan.credentials) {
    entries.push_back({credential, callers.at(credential.tenant)});
    entries.back().caller.roles = credential.roles;
  }
  gate_.emplace(callers.at(control::TenantSettings().name), std::move(entries));
  for (Domain& domain : domains_) {
    domain.daemon->supervisor().ListenForReadiness([this, &domain](bool ready) {
      const std::lock_guard lock(mutex_);
      domain.ready = ready;
      ReportLocked();
    });
  }
  return absl::OkStatus();
}

absl::Status Domains::StartOne(const Plan::Domain& plan, kserve::EndpointOptions options) {
  control::DaemonOptions settings = plan.daemon;
  settings.gpus = gpus_;
  ASSIGN_OR_RETURN(auto daemon, control::Daemon::Start(settings));
  Domain& domain = domains_.emplace_back();
  domain.name = plan.daemon.domain;
  domain.daemon = std::move(daemon);
  domain.models.emplace(*domain.daemon);
  options.ready = [this] { return ready(); };
  for (options.tenant = 0; options.tenant < plan.daemon.tenants.size(); ++options.tenant) {
    domain.endpoints.emplace_back(*domain.daemon, *domain.models, options);
  }
  return domain.models->Start(plan.repository);
}

bool Domains::started() const {
  return std::ranges::all_of(domains_, [](const Domain& one) { return one.models->started(); });
}

absl::StatusOr<std::pair<control::Daemon*, std::shared_ptr<control::Session>>> Domains::FindSession(
    const std::string& token) const {
  absl::Status failure;
  for (const Domain& domain : domains_) {
    const auto session = domain.daemon->FindSession(token);
    if (session.ok()) return std::pair(domain.daemon.get(), *session);
    failure.Update(session.status());
  }
  return failure;
}

bool Domains::ready() const {
  return std::ranges::all_of(domains_,
                             [](const Domain& one) { return one.daemon->supervisor().ready(); });
}

void Domains::ListenForReadiness(std::function<void(bool)> listener) {
  const std::lock_guard lock(mutex_);
  listener_ = std::move(listener);
  ReportLocked();
}

void Domains::ReportLocked() {
  if (listener_) listener_(std::ranges::all_of(domains_, &Domain::ready));
}

std::string Domains::RenderMetrics() {
  MergedMetrics merged;
  std::set<std::string> uuids;
  for (Domain& domain : domains_) {
    control::MetricsPage models;
    serving::ScrapeAsTriton(*domain.models, domain.daemon->services(), models);
    merged.Add(domain.name, domain.daemon->RenderMetrics() + models.Render());
    uuids.merge(domain.daemon->supervisor().ListGpus());
  }
  control::MetricsPage machine;
  machine.Gauge("shunter_build_info", "1, with the release.", {{"version", SHUNTER_VERSION}}, 1);
  for (const auto& [uuid, reading] : gpus_->Read(uuids)) control::ScrapeGpu(uuid, reading, machine);
  merged.Add("", machine.Render());
  return merged.Render();
}

void Domains::Stop(const std::function<bool()>& hurry) {
  std::vector<std::future<void>> stops;
  stops.reserve(domains_.size());
  for (Domain& domain : domains_) {
    stops.push_back(std::async(std::launch::async, [&domain] {
      domain.daemon->Stop();
      domain.models->Stop();
    }));
  }
  for (const std::future<void>& stop : stops) {
    while (stop.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      if (!hurry()) continue;
      for (Domain& domain : domains_) domain.daemon->Hurry();
    }
  }
}

}  // namespace shunter::api
