#include "clients/cpp/vulkan/application.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/connection.h"

namespace shunter::client {
namespace {

using internal::Application;

// As the daemon writes a device's.
std::string FormatUuid(const uint8_t* bytes) {
  std::string text = absl::BytesToHexString({reinterpret_cast<const char*>(bytes), VK_UUID_SIZE});
  for (const size_t position : {20, 16, 12, 8}) text.insert(position, "-");
  return "GPU-" + text;
}

absl::Status LacksCall(const char* name) {
  return absl::FailedPreconditionError(
      absl::StrCat("the application has no ", name, "; its instance and device need Vulkan 1.2"));
}

absl::Status FindCalls(const VulkanDevice& given, Application& found) {
#define SHUNTER_FIND(name) found.name = reinterpret_cast<PFN_##name>(find(#name));
#define SHUNTER_REQUIRE(name) \
  SHUNTER_FIND(name)          \
  if (found.name == nullptr) return LacksCall(#name);
  std::function<PFN_vkVoidFunction(const char*)> find =
      std::bind_front(given.get_instance_proc_addr, given.instance);
  SHUNTER_APPLICATION_INSTANCE_CALLS(SHUNTER_REQUIRE)
  find = std::bind_front(found.vkGetDeviceProcAddr, given.device);
  SHUNTER_APPLICATION_DEVICE_CALLS(SHUNTER_REQUIRE)
  SHUNTER_APPLICATION_EXTENSION_CALLS(SHUNTER_FIND)
#undef SHUNTER_REQUIRE
#undef SHUNTER_FIND
  return absl::OkStatus();
}

void ReadProperties(Application& application) {
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT host = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceTimelineSemaphoreProperties timelines = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_PROPERTIES};
  if (application.vkGetMemoryHostPointerPropertiesEXT != nullptr) timelines.pNext = &host;
  VkPhysicalDeviceIDProperties ids = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES, &timelines};
  VkPhysicalDeviceProperties2 all = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &ids};
  application.vkGetPhysicalDeviceProperties2(application.physical_device, &all);
  application.driver.set_device_uuid(FormatUuid(ids.deviceUUID));
  application.driver.set_driver_uuid(FormatUuid(ids.driverUUID));
  application.host_alignment = host.minImportedHostPointerAlignment;
  application.longest_step = timelines.maxTimelineSemaphoreValueDifference;
}

bool SharesSemaphores(const Application& application) {
  if (application.vkGetSemaphoreFdKHR == nullptr) return false;
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkPhysicalDeviceExternalSemaphoreInfo semaphore = {
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_SEMAPHORE_INFO, &type,
      VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
  VkExternalSemaphoreProperties found = {VK_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_PROPERTIES};
  application.vkGetPhysicalDeviceExternalSemaphoreProperties(application.physical_device,
                                                             &semaphore, &found);
  constexpr VkExternalSemaphoreFeatureFlags kBothWays =
      VK_EXTERNAL_SEMAPHORE_FEATURE_EXPORTABLE_BIT | VK_EXTERNAL_SEMAPHORE_FEATURE_IMPORTABLE_BIT;
  return (found.externalSemaphoreFeatures & kBothWays) == kBothWays;
}

}  // namespace

absl::Status internal::FromVulkan(VkResult result, const char* action) {
  const auto failure = [&](absl::StatusCode code, const auto& cause) {
    return absl::Status(code,
                        absl::StrCat("the application's driver cannot ", action, ": ", cause));
  };
  switch (result) {
    case VK_SUCCESS:
      return absl::OkStatus();
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      return failure(absl::StatusCode::kResourceExhausted, "VK_ERROR_OUT_OF_HOST_MEMORY");
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      return failure(absl::StatusCode::kResourceExhausted, "VK_ERROR_OUT_OF_DEVICE_MEMORY");
    case VK_ERROR_TOO_MANY_OBJECTS:
      return failure(absl::StatusCode::kResourceExhausted, "VK_ERROR_TOO_MANY_OBJECTS");
    case VK_ERROR_INVALID_EXTERNAL_HANDLE:
      return failure(absl::StatusCode::kFailedPrecondition, "VK_ERROR_INVALID_EXTERNAL_HANDLE");
    case VK_ERROR_DEVICE_LOST:
      return failure(absl::StatusCode::kAborted, "VK_ERROR_DEVICE_LOST");
    default:
      return failure(absl::StatusCode::kInternal, absl::StrCat("VkResult ", result));
  }
}

absl::StatusOr<Vulkan> Vulkan::Attach(const Client& client, const VulkanDevice& device,
                                      const Patience& patience) {
  if (device.get_instance_proc_addr == nullptr || device.instance == nullptr ||
      device.physical_device == nullptr || device.device == nullptr) {
    return absl::InvalidArgumentError("every field of a VulkanDevice must be set");
  }
  RETURN_IF_ERROR(internal::Access::Of(client)->RequireLocal().status());
  auto application =
      std::make_shared<Application>(Application{client, device.physical_device, device.device});
  RETURN_IF_ERROR(FindCalls(device, *application));
  ReadProperties(*application);
  application->shares_semaphores = SharesSemaphores(*application);
  ASSIGN_OR_RETURN(const DeviceList list, client.ListDevices(patience));
  for (const Device& each : list.devices) {
    if (each.uuid != application->driver.device_uuid() || application->neighbour_is_vulkan)
      continue;
    application->neighbour_is_vulkan = each.target == "vulkan";
    if (application->neighbour.empty() || application->neighbour_is_vulkan) {
      application->neighbour = each.name;
    }
  }
  return Vulkan(std::move(application));
}

const std::string& Vulkan::device() const { return application_->neighbour; }

}  // namespace shunter::client
