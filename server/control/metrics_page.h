#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

namespace shunter::control {

// Figures that are read at a scrape, in Prometheus's text format. A label's value may hold any
// bytes. Of samples with the same name and labels, the first is kept.
class MetricsPage {
 public:
  using Labels = std::map<std::string, std::string>;

  MetricsPage();
  ~MetricsPage();

  // NaN adds nothing.
  void Gauge(const char* name, const char* help, const Labels& labels, double value);
  void Counter(const char* name, const char* help, const Labels& labels, double value);
  // `counts` are each bucket's own, and are one more than `bounds`. It divides the bounds and the
  // sum by `unit`.
  void Histogram(const char* name, const char* help, const Labels& labels,
                 std::span<const uint64_t> bounds, std::span<const uint64_t> counts, uint64_t sum,
                 double unit);

  std::string Render() const;

 private:
  struct Families;
  const std::unique_ptr<Families> families_;
};

}  // namespace shunter::control
