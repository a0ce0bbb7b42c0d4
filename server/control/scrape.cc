#include "server/control/scrape.h"

#include <algorithm>
#include <array>

#include "server/control/sequences.h"
#include "server/control/session.h"
#include "server/control/stalls.h"
#include "server/control/survey.h"

namespace shunter::control {
namespace {

using Labels = MetricsPage::Labels;

constexpr double kNanosecondsInSecond = 1e9;

Labels With(Labels labels, const char* key, std::string value) {
  labels[key] = std::move(value);
  return labels;
}

template <const auto& Bounds>
void ScrapeHistogram(const char* name, const char* help, const Labels& labels,
                     const ipc::Histogram<Bounds>& histogram, double unit, MetricsPage& page) {
  std::array<uint64_t, Bounds.size() + 1> counts = {};
  std::ranges::transform(histogram.buckets, counts.begin(), &ipc::Count::get);
  page.Histogram(name, help, labels, Bounds, counts, histogram.sum.get(), unit);
}

void ScrapeTenant(const ipc::TenantTally& tenant, const Labels& labels, MetricsPage& page) {
  for (size_t code = 0; code < tenant.finished.size(); ++code) {
    const uint64_t count = tenant.finished[code].get();
    if (count == 0 && code != 0) continue;
    page.Counter("shunter_work_total", "Calls and submissions that a worker has finished.",
                 With(labels, "code", absl::StatusCodeToString(absl::StatusCode(code))), count);
  }
  page.Gauge("shunter_work_unfinished", "Calls and submissions that a worker has.", labels,
             tenant.unfinished.get());
  page.Gauge("shunter_work_running", "Those of them that have started.", labels,
             tenant.running.get());
  ScrapeHistogram("shunter_wait_duration_seconds",
                  "From work's arrival until it is ready: timelines, its queue, and preparation.",
                  labels, tenant.wait, kNanosecondsInSecond, page);
  ScrapeHistogram("shunter_queue_duration_seconds",
                  "From when work is ready until it starts: other work, and its batch.", labels,
                  tenant.queue, kNanosecondsInSecond, page);
  ScrapeHistogram("shunter_execute_duration_seconds", "From work's start to its end.", labels,
                  tenant.execute, kNanosecondsInSecond, page);
  page.Counter("shunter_tenant_device_seconds_total",
               "The device's busy time, shared equally among the work that was on it.", labels,
               tenant.device_time.get() / kNanosecondsInSecond);
  page.Gauge("shunter_tenant_memory_bytes", "Bytes that count against the tenant's quota.", labels,
             tenant.memory_bytes.get());
}

void ScrapeTally(const DeviceSurvey& seen, const Admission& admission, const Labels& labels,
                 MetricsPage& page) {
  const ipc::DeviceTally& tally = seen.tally->device();
  page.Counter("shunter_device_busy_seconds_total", "Time for which the device has had work.",
               labels, std::chrono::duration<double>(seen.device->ReadBusyTime()).count());
  page.Gauge("shunter_work_queued", "Work that is ready, and waits for the device or a batch.",
             labels, tally.queued.get());
  page.Gauge("shunter_memory_bytes", "Bytes that count against the device's budget.", labels,
             tally.memory_bytes.get());
  page.Gauge("shunter_memory_limit_bytes", "The device's budget, or else its memory.", labels,
             tally.memory_limit.get());
  page.Gauge("shunter_pool_bytes", "Memory that is held for pooled buffers.", labels,
             tally.pool_bytes.get());
  page.Gauge("shunter_pool_used_bytes", "The part of it that pooled buffers have.", labels,
             tally.pool_used_bytes.get());
  page.Counter("shunter_evictions_total",
               "Times that the worker has taken a module off the device.", labels,
               tally.evictions.get());
  page.Counter("shunter_reloads_total", "Times that it has brought one back.", labels,
               tally.reloads.get());
  page.Counter("shunter_programs_prepared_total",
               "Times that no cached program had a call's shape, and one was planned.", labels,
               tally.programs_made.get());
  ScrapeHistogram("shunter_batch_rows", "Rows in each run of a model that has dynamic batching.",
                  labels, tally.batch_rows, 1, page);
  if (seen.device->target() == "cuda") {
    for (const auto& [result, count] : {std::pair("hit", &tally.graphs_cached),
                                        {"patched", &tally.graphs_patched},
                                        {"miss", &tally.graphs_missed}}) {
      page.Counter("shunter_graph_launches_total", "Runs, by what the cache of CUDA graphs had.",
                   With(labels, "result", result), count->get());
    }
  }
  const std::span<const ipc::TenantTally> tenants = seen.tally->tenants();
  for (uint32_t number = 0; number < tenants.size(); ++number) {
    if (number != 0 && !tenants[number].used()) continue;
    ScrapeTenant(tenants[number], With(labels, "tenant", admission.tenant(number).name), page);
  }
}

void ScrapeModel(const ipc::ModuleTally& module, const Labels& labels, MetricsPage& page) {
  page.Counter("shunter_model_calls_total", "Calls that have finished, by any transport.", labels,
               module.finished.get());
  page.Counter("shunter_model_failures_total", "Those of them that failed.", labels,
               module.failed.get());
  page.Gauge("shunter_model_pending_calls", "Calls that have not started.", labels,
             module.pending.get());
  for (const auto& [stage, time] :
       {std::pair("wait", &module.wait), {"queue", &module.queue}, {"execute", &module.execute}}) {
    page.Counter("shunter_model_seconds_total", "Time that finished calls spent in each stage.",
                 With(labels, "stage", stage), time->get() / kNanosecondsInSecond);
  }
}

void ScrapeDevice(const DeviceSurvey& seen, const Labels& labels, MetricsPage& page) {
  const v1::Device& device = seen.device->description();
  page.Gauge("shunter_device_info", "1, with what the device is.",
             {{"device", device.name()},
              {"target", device.target()},
              {"description", device.description()},
              {"gpu_uuid", seen.device->is_gpu() ? device.uuid() : ""}},
             1);
  page.Gauge("shunter_device_ready", "1 if the device has a worker.", labels, seen.ready ? 1 : 0);
  page.Gauge("shunter_buffer_bytes", "Bytes in clients' buffers.", labels, seen.buffer_bytes);
  page.Gauge("shunter_staging_bytes", "Host memory for payloads, in use and kept for reuse.",
             labels, seen.staging_bytes);
  page.Gauge("shunter_pending_requests", "Submissions, loads and allocations that the worker has.",
             labels, seen.unanswered);
  page.Gauge("shunter_quarantined_modules", "Modules that are refused for killing its workers.",
             labels, seen.quarantined);
  page.Counter("shunter_worker_restarts_total", "Workers that died and were replaced.", labels,
               seen.device->restarts());
}

}  // namespace

void ScrapeDaemon(const Services& services, uint64_t sessions, MetricsPage& page) {
  page.Gauge("shunter_sessions", "Open sessions.", {}, sessions);
  page.Gauge("shunter_modules", "Modules in the store.", {}, services.catalog.size());
  page.Gauge("shunter_sequences", "Sequences that have not ended.", {}, services.sequences.size());
  for (const auto& [name, kind] : {std::pair("buffer", HandleKind::kBuffer),
                                   {"timeline", HandleKind::kTimeline},
                                   {"queue", HandleKind::kQueue}}) {
    page.Gauge("shunter_handles", "Handles that sessions hold.", {{"kind", name}},
               services.handles.live(kind));
  }
  page.Gauge("shunter_stalled_waits", "Submissions that have waited on a timeline for over 30 s.",
             {}, services.stalls.stalled());
  page.Counter("shunter_wait_cycles_total", "Cycles of waits that were found and failed.", {},
               services.stalls.cycles());

  const Survey survey = Survey::Take(services);
  for (const DeviceSurvey& seen : survey.devices) {
    const Labels labels = {{"device", seen.device->name()}};
    ScrapeDevice(seen, labels, page);
    if (seen.tally != nullptr) ScrapeTally(seen, services.admission, labels, page);
    for (const auto& [module, names] : survey.modules) {
      const ipc::ModuleTally* tally = seen.Find(*module);
      if (tally == nullptr || names.empty()) continue;
      ScrapeModel(*tally, With(labels, "model", names.front()), page);
    }
  }
}

void ScrapeGpu(const std::string& uuid, const ipc::GpuReading& reading, MetricsPage& page) {
  const Labels labels = {{"gpu_uuid", uuid}};
  const auto gauge = [&](const char* name, const char* tritons, const char* help, double value) {
    page.Gauge(name, help, labels, value);
    if (tritons != nullptr) page.Gauge(tritons, help, labels, value);
  };
  gauge("shunter_gpu_utilization_ratio", "nv_gpu_utilization",
        "The share of the last moment in which any process had a kernel on the card.",
        reading.utilization);
  gauge("shunter_gpu_memory_used_bytes", "nv_gpu_memory_used_bytes",
        "The card's memory that any process or the driver has.", reading.memory_used_bytes);
  gauge("shunter_gpu_memory_limit_bytes", "nv_gpu_memory_total_bytes", "The card's memory.",
        reading.memory_total_bytes);
  gauge("shunter_gpu_power_watts", "nv_gpu_power_usage", "What the card draws, in watts.",
        reading.power_watts);
  gauge("shunter_gpu_power_limit_watts", "nv_gpu_power_limit", "What it may draw, in watts.",
        reading.power_limit_watts);
  gauge("shunter_gpu_temperature_celsius", nullptr, "The temperature of the card's die.",
        reading.temperature_celsius);
  for (const char* name : {"shunter_gpu_energy_joules_total", "nv_energy_consumption"}) {
    page.Counter(name, "Joules that the card has used since its driver was loaded.", labels,
                 reading.energy_joules);
  }
}

}  // namespace shunter::control
