#include "backends/cuda/backend.h"

#include <cstdlib>

#include "absl/strings/numbers.h"
#include "backends/cuda/cudnn_api.h"
#include "backends/cuda/device.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

absl::StatusOr<uint32_t> CountDevices() {
  RETURN_IF_ERROR(LoadDriver());
  int count = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuDeviceGetCount, &count));
  if (count == 0) return absl::FailedPreconditionError("the NVIDIA driver sees no GPU");
  return count;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the interface's.
absl::StatusOr<std::unique_ptr<hal::Device>> OpenDevice(hal::DeviceOptions options) {
  Settings settings;
  if (const char* given = std::getenv("SHUNTER_CUDA_YIELD_MICROSECONDS")) {
    uint32_t spacing = 0;
    if (!absl::SimpleAtoi(given, &spacing)) {
      return absl::InvalidArgumentError("SHUNTER_CUDA_YIELD_MICROSECONDS is " + Quote(given) +
                                        ", expected a whole number below 2^32");
    }
    settings.yield_spacing = std::chrono::microseconds(spacing);
  }
  return Device::Open(options, settings);
}

}  // namespace

void WarmUp() {
  // cuDNN brings cuBLASLt and NVRTC with it. Whoever needs one that is missing is told then.
  if (LoadDriver().ok()) CudnnFunctions().IgnoreError();
}

hal::Backend GetBackend() {
  return {.target = "cuda", .count_devices = CountDevices, .open = OpenDevice};
}

}  // namespace shunter::cuda
