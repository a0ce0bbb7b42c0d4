// The backend of a build of the core alone.
#include "backends/vulkan/backend.h"

namespace shunter::vulkan {
namespace {

absl::Status Absent() { return absl::FailedPreconditionError("this build has no Vulkan support"); }

}  // namespace

std::shared_ptr<void> WarmUp() { return nullptr; }

hal::Backend GetBackend() {
  return {
      .target = "vulkan",
      .count_devices = []() -> absl::StatusOr<uint32_t> { return Absent(); },
      // NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the interface's.
      .open = [](hal::DeviceOptions) -> absl::StatusOr<std::unique_ptr<hal::Device>> {
        return Absent();
      },
  };
}

}  // namespace shunter::vulkan
