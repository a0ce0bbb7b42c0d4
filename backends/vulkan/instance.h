#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/vulkan/api.h"

namespace shunter::vulkan {

// Vulkan's loader, and an instance of it. With $SHUNTER_VULKAN_VALIDATE=1 it runs Khronos's
// validation layer, checks of synchronisation included, and logs what that finds.
class Instance {
 public:
  // The error says why there is no device.
  static absl::StatusOr<std::unique_ptr<Instance>> Open();

  // The instance's calls only.
  const Api& api() const { return api_; }
  // At least one, in an order that every worker agrees on: discrete cards first, software last.
  const std::vector<VkPhysicalDevice>& devices() const { return devices_; }

  // A call that Api lacks. Null if no driver has it.
  PFN_vkVoidFunction Find(const char* name) const;

 private:
  absl::Status Create(bool validate);
  absl::Status ListDevices();

  PFN_vkGetInstanceProcAddr find_ = nullptr;
  Api api_;
  Owned<void*> library_;
  Owned<VkInstance> instance_;
  Owned<VkDebugUtilsMessengerEXT> messenger_;
  std::vector<VkPhysicalDevice> devices_;
};

}  // namespace shunter::vulkan
