#include "server/control/metrics.h"

#include <prometheus/counter.h>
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

std::string Metrics::Render() const {
  return prometheus::TextSerializer().Serialize(families_->registry.Collect());
}

}  // namespace shunter::control
