#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/clock.h"

namespace shunter::control {

// The daemon's Prometheus metrics. Labels come only from the daemon's own words, so no client can
// add a series. Thread-safe.
class Metrics {
 public:
  // What is read at each scrape.
  struct Snapshot {
    struct Device {
      std::string name;
      bool ready = false;
      uint64_t restarts = 0;
      uint64_t buffer_bytes = 0;
      uint64_t staging_bytes = 0;
      uint64_t unanswered = 0;
      uint64_t bytes_in_use = 0;
      uint64_t evictions = 0;
      uint64_t reloads = 0;
    };
    std::vector<Device> devices;
    uint64_t sessions = 0;
    uint64_t modules = 0;
    uint64_t buffers = 0;
    uint64_t timelines = 0;
    uint64_t queues = 0;
    uint64_t sequences = 0;
  };

  Metrics();
  ~Metrics();

  void CountRequest(const char* method, absl::StatusCode code);
  // `device` is empty if the work was refused before it had one.
  void CountSubmission(const std::string& device, absl::StatusCode code, uint64_t count = 1);
  void TimeInvoke(const std::string& device, Duration duration);

  // In Prometheus's text format.
  std::string Render(const Snapshot& snapshot) const;

 private:
  struct Families;
  const std::unique_ptr<Families> families_;
};

}  // namespace shunter::control
