#include "server/control/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace shunter::control {

// Counters by one label and a status code. Family::Add takes microseconds, so it is called once
// each.
class CountersByCode {
 public:
  CountersByCode(prometheus::Registry& registry, const char* name, const char* help,
                 const char* label)
      : family_(prometheus::BuildCounter().Name(name).Help(help).Register(registry)),
        label_(label) {}

  void Count(const std::string& value, absl::StatusCode code, uint64_t count = 1) {
    const std::lock_guard lock(mutex_);
    prometheus::Counter*& counter = counters_[{value, code}];
    if (counter == nullptr) {
      counter = &family_.Add({{label_, value}, {"code", absl::StatusCodeToString(code)}});
    }
    counter->Increment(static_cast<double>(count));
  }

 private:
  prometheus::Family<prometheus::Counter>& family_;
  const char* label_;
  std::mutex mutex_;
  absl::flat_hash_map<std::pair<std::string, absl::StatusCode>, prometheus::Counter*> counters_;
};

struct Metrics::Families {
  prometheus::Registry registry;
  CountersByCode requests{registry, "shunter_requests_total", "gRPC calls that have ended.",
                          "method"};
  CountersByCode submissions{registry, "shunter_submissions_total",
                             "Submissions that have finished.", "device"};
  prometheus::Family<prometheus::Histogram>& invoke_times =
      prometheus::BuildHistogram()
          .Name("shunter_invoke_duration_seconds")
          .Help("Successful Invoke calls, from the request to the outputs.")
          .Register(registry);
  std::mutex mutex;
  absl::flat_hash_map<std::string, prometheus::Histogram*> invoke_times_by_device;
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

void Metrics::CountRequest(const char* method, absl::StatusCode code) {
  families_->requests.Count(method, code);
}

void Metrics::CountSubmission(const std::string& device, absl::StatusCode code, uint64_t count) {
  families_->submissions.Count(device, code, count);
}

void Metrics::TimeInvoke(const std::string& device, Duration duration) {
  const std::lock_guard lock(families_->mutex);
  prometheus::Histogram*& histogram = families_->invoke_times_by_device[device];
  if (histogram == nullptr) {
    histogram = &families_->invoke_times.Add(
        {{"device", device}},
        prometheus::Histogram::BucketBoundaries{25e-6, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01,
                                                0.025, 0.1, 0.25, 1, 5, 30});
  }
  histogram->Observe(std::chrono::duration<double>(duration).count());
}

std::string Metrics::Render(const Snapshot& snapshot) const {
  prometheus::Registry now;
  const auto gauge = [&now](const char* name, const char* help, const prometheus::Labels& labels,
                            uint64_t value) {
    prometheus::BuildGauge().Name(name).Help(help).Register(now).Add(labels).Set(
        static_cast<double>(value));
  };
  const auto counter = [&now](const char* name, const char* help, const prometheus::Labels& labels,
                              uint64_t value) {
    prometheus::BuildCounter().Name(name).Help(help).Register(now).Add(labels).Increment(
        static_cast<double>(value));
  };
  gauge("shunter_sessions", "Open sessions.", {}, snapshot.sessions);
  gauge("shunter_modules", "Modules in the store.", {}, snapshot.modules);
  gauge("shunter_sequences", "Sequences that have not ended.", {}, snapshot.sequences);
  for (const auto& [kind, count] : {std::pair("buffer", snapshot.buffers),
                                    {"timeline", snapshot.timelines},
                                    {"queue", snapshot.queues}}) {
    gauge("shunter_handles", "Handles that sessions hold.", {{"kind", kind}}, count);
  }
  for (const Snapshot::Device& device : snapshot.devices) {
    const prometheus::Labels labels = {{"device", device.name}};
    gauge("shunter_device_ready", "1 if the device has a worker.", labels, device.ready ? 1 : 0);
    gauge("shunter_buffer_bytes", "Bytes in clients' buffers.", labels, device.buffer_bytes);
    gauge("shunter_staging_bytes", "Host memory for payloads, in use and kept for reuse.", labels,
          device.staging_bytes);
    gauge("shunter_pending_requests", "Submissions, loads and allocations that the worker has.",
          labels, device.unanswered);
    gauge("shunter_memory_bytes", "Bytes that count against the device's budget.", labels,
          device.bytes_in_use);
    counter("shunter_evictions_total", "Times that the worker has taken a module off the device.",
            labels, device.evictions);
    counter("shunter_reloads_total", "Times that it has brought one back.", labels, device.reloads);
    counter("shunter_worker_restarts_total", "Workers that died and were replaced.", labels,
            device.restarts);
  }
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(families_->registry.Collect()) + serializer.Serialize(now.Collect());
}

}  // namespace shunter::control
