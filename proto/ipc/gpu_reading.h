// Between the front and `shunter-worker --gauges`, which opens NVML so that the front need not.
// Each packet from the front is a GPU's UUID, as text, and is answered with one GpuReading. A
// process that has no NVML exits instead, with kNoGaugesStatus.
#pragma once

#include <limits>

namespace shunter::ipc {

inline constexpr const char* kGaugesFlag = "--gauges";
inline constexpr int kNoGaugesStatus = 3;

// Of the whole card, whoever uses it. NaN is a figure that the card does not give.
struct GpuReading {
  static constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

  // From 0 to 1.
  double utilization = kUnknown;
  double memory_used_bytes = kUnknown;
  double memory_total_bytes = kUnknown;
  double power_watts = kUnknown;
  double power_limit_watts = kUnknown;
  // Since the driver was loaded.
  double energy_joules = kUnknown;
  double temperature_celsius = kUnknown;
};

}  // namespace shunter::ipc
