#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "backends/hal/device.h"
#include "base/status.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::worker {

// Fails unless the opaque fds of a client's driver mean something to the device.
inline absl::Status CheckSameDriver(const hal::DeviceInfo& device,
                                    const local::v1::VulkanDriver& client) {
  if (device.driver_uuid.empty()) {
    return absl::FailedPreconditionError("only a vulkan device takes Vulkan's fds");
  }
  if (client.device_uuid() != device.uuid) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the application is on the card ", Quote(client.device_uuid()), ", not ", device.uuid));
  }
  if (client.driver_uuid() == device.driver_uuid) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the application and the daemon have different Vulkan drivers, or versions of one");
}

}  // namespace shunter::worker
