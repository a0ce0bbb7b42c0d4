#include "server/serving/triton_metrics.h"

#include <algorithm>
#include <map>
#include <string>

#include "server/control/survey.h"
#include "server/serving/limits.h"

namespace shunter::serving {
namespace {

// By name, for its highest version.
std::map<std::string, uint64_t> CountPendingCalls(const control::Survey& survey) {
  std::map<std::string, uint64_t> pending;
  for (const auto& [module, names] : survey.modules) {
    for (const control::DeviceSurvey& device : survey.devices) {
      const ipc::ModuleTally* tally = device.Find(*module);
      if (tally == nullptr) continue;
      for (const std::string& name : names) pending[name] += tally->pending.get();
    }
  }
  return pending;
}

void ScrapeStatistics(const inference::ModelStatistics& totals,
                      const control::MetricsPage::Labels& labels, control::MetricsPage& page) {
  const inference::InferStatistics& times = totals.inference_stats();
  page.Counter("nv_inference_request_success", "Requests that have succeeded.", labels,
               times.success().count());
  page.Counter("nv_inference_request_failure", "Requests that have failed.", labels,
               times.fail().count());
  page.Counter("nv_inference_count", "Rows in the requests that have succeeded.", labels,
               totals.inference_count());
  page.Counter("nv_inference_exec_count", "Runs of the model, each of a batch or of one request.",
               labels, totals.execution_count());
  const auto time = [&](const char* name, const char* help, const auto& total) {
    const uint64_t microseconds = total.ns() / 1000;
    page.Counter(name, help, labels, microseconds);
  };
  time("nv_inference_request_duration_us", "Microseconds from requests to their answers.",
       times.success());
  time("nv_inference_queue_duration_us", "Microseconds for which requests waited to start.",
       times.queue());
  time("nv_inference_compute_infer_duration_us", "Microseconds for which requests ran.",
       times.compute_infer());
  time("nv_inference_compute_input_duration_us", "0, since transfers count as running.",
       times.compute_input());
  time("nv_inference_compute_output_duration_us", "0, since transfers count as running.",
       times.compute_output());
}

}  // namespace

void ScrapeAsTriton(Models& models, const control::Services& services, control::MetricsPage& page) {
  std::vector<std::shared_ptr<Model>> all = models.List("");
  all.resize(std::min(all.size(), kMaxModels));
  const std::map<std::string, uint64_t> pending =
      CountPendingCalls(control::Survey::Take(services));
  for (size_t at = 0; at < all.size(); ++at) {
    const Model& model = *all[at];
    const control::MetricsPage::Labels labels = {{"model", model.name()},
                                                 {"version", std::to_string(model.version())}};
    ScrapeStatistics(model.profile().statistics.Read(), labels, page);
    const bool highest = at + 1 == all.size() || all[at + 1]->name() != model.name();
    if (const auto found = pending.find(model.name()); highest && found != pending.end()) {
      page.Gauge("nv_inference_pending_request_count", "Calls that have not started.", labels,
                 found->second);
    }
  }
}

}  // namespace shunter::serving
