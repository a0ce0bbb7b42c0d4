// The backend of a build that found no CUDA headers.
#include "backends/cuda/backend.h"

namespace shunter::cuda {
namespace {

absl::Status Absent() {
  return absl::FailedPreconditionError(
      "this build has no CUDA support because the CUDA 13, cuBLASLt, cuDNN and NVRTC headers were "
      "not found (see docs/cuda.md)");
}

}  // namespace

void WarmUp() {}

hal::Backend GetBackend() {
  return {
      .target = "cuda",
      .count_devices = []() -> absl::StatusOr<uint32_t> { return Absent(); },
      // NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the interface's.
      .open = [](hal::DeviceOptions) -> absl::StatusOr<std::unique_ptr<hal::Device>> {
        return Absent();
      },
  };
}

}  // namespace shunter::cuda
