#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "base/clock.h"

namespace shunter::control {

// The metrics that the front counts; scrape.h has the rest. Labels come only from the daemon's own
// words, so no client can add a series. Thread-safe.
class Metrics {
 public:
  Metrics();
  ~Metrics();

  void CountRequest(const char* method, absl::StatusCode code);
  // `device` is empty if the work was refused before it had one.
  void CountSubmission(const std::string& device, absl::StatusCode code, uint64_t count = 1);
  void TimeInvoke(const std::string& device, Duration duration);

  // In Prometheus's text format.
  std::string Render() const;

 private:
  struct Families;
  const std::unique_ptr<Families> families_;
};

}  // namespace shunter::control
