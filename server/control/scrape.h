// The metrics that are read when they are asked for. docs/monitoring.md lists them.
#pragma once

#include <cstdint>
#include <string>

#include "proto/ipc/gpu_reading.h"
#include "server/control/metrics_page.h"

namespace shunter::control {

struct Services;

// A label's value is the daemon's own word, a configured tenant or a loaded model's name. So no
// call can add a series but a load.
void ScrapeDaemon(const Services& services, uint64_t sessions, MetricsPage& page);

// Under Shunter's names, and under Triton's.
void ScrapeGpu(const std::string& uuid, const ipc::GpuReading& reading, MetricsPage& page);

}  // namespace shunter::control
