#include "server/control/survey.h"

#include <algorithm>

#include "server/control/session.h"

namespace shunter::control {
namespace {

DeviceSurvey SurveyDevice(const Device& device, std::span<const Catalog::Listed> modules) {
  DeviceSurvey seen = {.device = &device, .tally = device.tally()};
  if (const absl::StatusOr<Link> link = device.link(); link.ok()) {
    const Worker& worker = *link->worker;
    seen.ready = true;
    seen.buffer_bytes = worker.buffer_bytes;
    seen.staging_bytes = link->staging->bytes();
    const int64_t requests =
        static_cast<int64_t>(worker.unanswered()) - worker.rings - worker.inquiries;
    seen.unanswered = std::max<int64_t>(requests, 0) + worker.ring_submissions;
  }
  seen.quarantined = std::ranges::count_if(
      modules, [&](const Catalog::Listed& one) { return !device.CheckAdmits(*one.module).ok(); });
  if (seen.tally == nullptr) return seen;
  for (const ipc::ModuleTally& module : seen.tally->device().modules) {
    if (const uint64_t key = module.key.get()) seen.modules[key] = &module;
  }
  return seen;
}

}  // namespace

const ipc::ModuleTally* DeviceSurvey::Find(const StoredModule& module) const {
  const auto found = modules.find(module.key());
  return found == modules.end() ? nullptr : found->second;
}

Survey Survey::Take(const Services& services) {
  Survey survey = {.modules = services.catalog.ListWithNames()};
  std::ranges::stable_sort(survey.modules, [](const auto& one, const auto& other) {
    return !one.names.empty() && (other.names.empty() || one.names < other.names);
  });
  for (const auto& device : services.supervisor.devices()) {
    survey.devices.push_back(SurveyDevice(*device, survey.modules));
  }
  return survey;
}

}  // namespace shunter::control
