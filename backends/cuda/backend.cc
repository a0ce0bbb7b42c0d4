#include "backends/cuda/backend.h"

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
  return Device::Open(options);
}

}  // namespace

hal::Backend GetBackend() {
  return {.target = "cuda", .count_devices = CountDevices, .open = OpenDevice};
}

}  // namespace shunter::cuda
