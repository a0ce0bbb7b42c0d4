#include "server/control/metrics_page.h"

#include <google/protobuf/stubs/common.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace shunter::control {
namespace {

// Prometheus refuses a whole page for one value that is not UTF-8.
std::string AsLabel(const std::string& value) {
  const bool fit = google::protobuf::internal::IsStructurallyValidUTF8(value) &&
                   std::ranges::none_of(value, absl::ascii_iscntrl);
  return fit ? value : Printable(value);
}

}  // namespace

struct MetricsPage::Families {
  // Null if there is such a sample already.
  prometheus::ClientMetric* Add(const char* name, const char* help, prometheus::MetricType type,
                                const Labels& labels) {
    const auto [place, fresh] = places.try_emplace(name, all.size());
    if (fresh) all.push_back({name, help, type, {}});
    prometheus::ClientMetric sample;
    for (const auto& [key, value] : labels) sample.label.push_back({key, AsLabel(value)});
    if (!seen.emplace(place->second, sample.label).second) return nullptr;
    return &all[place->second].metric.emplace_back(std::move(sample));
  }

  std::vector<prometheus::MetricFamily> all;
  std::map<std::string, size_t> places;
  std::set<std::pair<size_t, std::vector<prometheus::ClientMetric::Label>>> seen;
};

MetricsPage::MetricsPage() : families_(std::make_unique<Families>()) {}

MetricsPage::~MetricsPage() = default;

void MetricsPage::Gauge(const char* name, const char* help, const Labels& labels, double value) {
  if (std::isnan(value)) return;
  if (auto* sample = families_->Add(name, help, prometheus::MetricType::Gauge, labels)) {
    sample->gauge.value = value;
  }
}

void MetricsPage::Counter(const char* name, const char* help, const Labels& labels, double value) {
  if (std::isnan(value)) return;
  if (auto* sample = families_->Add(name, help, prometheus::MetricType::Counter, labels)) {
    sample->counter.value = value;
  }
}

void MetricsPage::Histogram(const char* name, const char* help, const Labels& labels,
                            std::span<const uint64_t> bounds, std::span<const uint64_t> counts,
                            uint64_t sum, double unit) {
  auto* sample = families_->Add(name, help, prometheus::MetricType::Histogram, labels);
  if (sample == nullptr) return;
  prometheus::ClientMetric::Histogram& histogram = sample->histogram;
  histogram.sample_sum = static_cast<double>(sum) / unit;
  for (size_t bucket = 0; bucket < counts.size(); ++bucket) {
    histogram.sample_count += counts[bucket];
    histogram.bucket.push_back(
        {histogram.sample_count, bucket < bounds.size() ? static_cast<double>(bounds[bucket]) / unit
                                                        : std::numeric_limits<double>::infinity()});
  }
}

std::string MetricsPage::Render() const {
  return prometheus::TextSerializer().Serialize(families_->all);
}

}  // namespace shunter::control
