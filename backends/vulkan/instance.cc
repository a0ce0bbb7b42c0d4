#include "backends/vulkan/instance.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status.h"

namespace shunter::vulkan {
namespace {

constexpr const char* kValidationLayer = "VK_LAYER_KHRONOS_validation";

std::string NameOf(VkResult result) {
  switch (result) {
#define SHUNTER_VULKAN_NAME(name) \
  case name:                      \
    return #name;
    SHUNTER_VULKAN_NAME(VK_ERROR_DEVICE_LOST)
    SHUNTER_VULKAN_NAME(VK_ERROR_EXTENSION_NOT_PRESENT)
    SHUNTER_VULKAN_NAME(VK_ERROR_FEATURE_NOT_PRESENT)
    SHUNTER_VULKAN_NAME(VK_ERROR_INITIALIZATION_FAILED)
    SHUNTER_VULKAN_NAME(VK_ERROR_INVALID_EXTERNAL_HANDLE)
    SHUNTER_VULKAN_NAME(VK_ERROR_MEMORY_MAP_FAILED)
    SHUNTER_VULKAN_NAME(VK_ERROR_OUT_OF_DEVICE_MEMORY)
    SHUNTER_VULKAN_NAME(VK_ERROR_OUT_OF_HOST_MEMORY)
    SHUNTER_VULKAN_NAME(VK_ERROR_TOO_MANY_OBJECTS)
    SHUNTER_VULKAN_NAME(VK_ERROR_UNKNOWN)
#undef SHUNTER_VULKAN_NAME
    default:
      return absl::StrCat("VkResult ", result);
  }
}

VKAPI_ATTR VkBool32 VKAPI_CALL Report(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                      VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                                      const VkDebugUtilsMessengerCallbackDataEXT* data,
                                      void* /*context*/) {
  log::Error(absl::StrCat("Vulkan validation error: ", data->pMessage));
  return VK_FALSE;
}

}  // namespace

absl::Status ToStatus(VkResult result, const char* action) {
  if (result == VK_SUCCESS) return absl::OkStatus();
  const std::string message = absl::StrCat("cannot ", action, ": ", NameOf(result));
  switch (result) {
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
      return absl::ResourceExhaustedError(message);
    default:
      return absl::InternalError(message);
  }
}

absl::StatusOr<std::unique_ptr<Instance>> Instance::Open() {
  auto instance = std::make_unique<Instance>();
  // Drivers leave threads and exit handlers behind, so it stays mapped.
  instance->library_ = {dlopen("libvulkan.so.1", RTLD_NOW | RTLD_NODELETE), dlclose};
  if (!instance->library_) {
    return absl::FailedPreconditionError(absl::StrCat("Vulkan is not installed: ", dlerror()));
  }
  const char* validate = std::getenv("SHUNTER_VULKAN_VALIDATE");
  RETURN_IF_ERROR(instance->Create(validate != nullptr && std::string_view(validate) == "1"));
  RETURN_IF_ERROR(instance->ListDevices());
  return instance;
}

absl::Status Instance::Create(bool validate) {
  find_ =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library_.get(), "vkGetInstanceProcAddr"));
  if (find_ == nullptr)
    return absl::FailedPreconditionError("libvulkan.so.1 is not Vulkan's loader");

  const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                         .pApplicationName = "shunter",
                                         .apiVersion = VK_API_VERSION_1_3};
  const auto synchronisation = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const VkValidationFeaturesEXT checks = {.sType = VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT,
                                          .enabledValidationFeatureCount = 1,
                                          .pEnabledValidationFeatures = &synchronisation};
  const char* const extensions[] = {VK_EXT_DEBUG_UTILS_EXTENSION_NAME,
                                    VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME};
  VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                               .pApplicationInfo = &application};
  if (validate) {
    info.pNext = &checks;
    info.enabledLayerCount = 1;
    info.ppEnabledLayerNames = &kValidationLayer;
    info.enabledExtensionCount = std::size(extensions);
    info.ppEnabledExtensionNames = extensions;
  }
  VkInstance instance = nullptr;
  const VkResult result = reinterpret_cast<PFN_vkCreateInstance>(
      find_(nullptr, "vkCreateInstance"))(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    return absl::FailedPreconditionError("no Vulkan driver is installed");
  }
  if (result == VK_ERROR_LAYER_NOT_PRESENT) {
    return absl::FailedPreconditionError(absl::StrCat(kValidationLayer, " is not installed"));
  }
  RETURN_IF_ERROR(ToStatus(result, "start Vulkan"));
#define SHUNTER_VULKAN_FIND(name) api_.name = reinterpret_cast<PFN_##name>(find_(instance, #name));
  SHUNTER_VULKAN_INSTANCE_CALLS(SHUNTER_VULKAN_FIND)
#undef SHUNTER_VULKAN_FIND
  instance_ = {instance, [this](VkInstance old) { api_.vkDestroyInstance(old, nullptr); }};
  if (api_.vkGetPhysicalDeviceProperties2 == nullptr) {
    return absl::FailedPreconditionError("Vulkan's loader is older than version 1.1");
  }
  if (!validate) return absl::OkStatus();

  const VkDebugUtilsMessengerCreateInfoEXT listener = {
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = Report};
  VkDebugUtilsMessengerEXT messenger = nullptr;
  RETURN_IF_ERROR(
      ToStatus(api_.vkCreateDebugUtilsMessengerEXT(instance, &listener, nullptr, &messenger),
               "listen to the validation layer"));
  messenger_ = {messenger, [this](VkDebugUtilsMessengerEXT old) {
                  api_.vkDestroyDebugUtilsMessengerEXT(instance_.get(), old, nullptr);
                }};
  return absl::OkStatus();
}

PFN_vkVoidFunction Instance::Find(const char* name) const { return find_(instance_.get(), name); }

absl::Status Instance::ListDevices() {
  uint32_t count = 0;
  VkResult result = api_.vkEnumeratePhysicalDevices(instance_.get(), &count, nullptr);
  // The loader fails in this way when every driver finds nothing.
  if (result == VK_ERROR_INITIALIZATION_FAILED || (result == VK_SUCCESS && count == 0)) {
    return absl::FailedPreconditionError("no Vulkan driver sees a device");
  }
  devices_.resize(count);
  if (result == VK_SUCCESS) {
    result = api_.vkEnumeratePhysicalDevices(instance_.get(), &count, devices_.data());
  }
  RETURN_IF_ERROR(ToStatus(result, "list Vulkan's devices"));
  devices_.resize(count);
  std::ranges::stable_sort(devices_, {}, [this](VkPhysicalDevice device) {
    VkPhysicalDeviceProperties properties;
    api_.vkGetPhysicalDeviceProperties(device, &properties);
    if (properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 0;
    return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
  });
  return absl::OkStatus();
}

}  // namespace shunter::vulkan
