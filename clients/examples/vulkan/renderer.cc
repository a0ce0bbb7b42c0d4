#include "renderer.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>

namespace {

constexpr uint32_t kDrawCode[] = {
#include "draw.inc"
};
constexpr uint32_t kAddCode[] = {
#include "add.inc"
};
constexpr uint32_t kWorkgroup = 64;
// Each keeps its descriptors until the end.
constexpr uint32_t kMostPasses = 256;
constexpr VkAccessFlags kAnyAccess = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
constexpr VkPipelineStageFlags kAnyStage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;

void Require(VkResult result) {
  if (result == VK_SUCCESS) return;
  std::cerr << "Vulkan has failed with VkResult " << result << '\n';
  std::_Exit(EXIT_FAILURE);
}

template <typename Item, typename Function, typename... Arguments>
std::vector<Item> Enumerate(Function function, Arguments... arguments) {
  uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<Item> items(count);
  function(arguments..., &count, items.data());
  return items;
}

// Passes a buffer between this queue and the daemon, and orders all other memory too.
void HandOver(VkCommandBuffer commands, VkBuffer buffer, uint32_t from, uint32_t to) {
  const VkMemoryBarrier rest = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                .dstAccessMask = kAnyAccess | VK_ACCESS_HOST_READ_BIT};
  const VkBufferMemoryBarrier shared = {.sType = VK_STRUCTURE_TYPE_BUFFER_MEMORY_BARRIER,
                                        .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                        .dstAccessMask = kAnyAccess,
                                        .srcQueueFamilyIndex = from,
                                        .dstQueueFamilyIndex = to,
                                        .buffer = buffer,
                                        .size = VK_WHOLE_SIZE};
  vkCmdPipelineBarrier(commands, kAnyStage, kAnyStage | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &rest, 1,
                       &shared, 0, nullptr);
}

}  // namespace

template <typename Info, typename Handle, typename Destroy>
Handle Renderer::Create(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*,
                                           Handle*),
                        Destroy destroy, const Info& info) {
  Handle handle = VK_NULL_HANDLE;
  Require(create(handles_.device, &info, nullptr, &handle));
  cleanups_.emplace_back([=, this] { destroy(handles_.device, handle, nullptr); });
  return handle;
}

Renderer::Renderer(std::string_view without) {
  const VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                         .apiVersion = VK_API_VERSION_1_2};
  const VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                     .pApplicationInfo = &application};
  Require(vkCreateInstance(&info, nullptr, &handles_.instance));
  ChooseCard();
  OpenDevice(without);
  CreateLayoutsAndPools();
  draw_ = CreatePipeline(kDrawCode);
  add_ = CreatePipeline(kAddCode);
}

Renderer::~Renderer() {
  vkDeviceWaitIdle(handles_.device);
  for (; !cleanups_.empty(); cleanups_.pop_back()) cleanups_.back()();
  vkDestroyDevice(handles_.device, nullptr);
  vkDestroyInstance(handles_.instance, nullptr);
}

void Renderer::ChooseCard() {
  const auto cards = Enumerate<VkPhysicalDevice>(vkEnumeratePhysicalDevices, handles_.instance);
  if (cards.empty()) Require(VK_ERROR_INITIALIZATION_FAILED);
  handles_.physical_device = *std::ranges::min_element(cards, {}, [](VkPhysicalDevice card) {
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(card, &properties);
    if (properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 0;
    return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
  });
  const auto families = Enumerate<VkQueueFamilyProperties>(vkGetPhysicalDeviceQueueFamilyProperties,
                                                           handles_.physical_device);
  while ((families.at(family_).queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) ++family_;
}

void Renderer::OpenDevice(std::string_view without) {
  const auto offered = Enumerate<VkExtensionProperties>(vkEnumerateDeviceExtensionProperties,
                                                        handles_.physical_device, nullptr);
  std::vector<const char*> extensions;
  for (const VkExtensionProperties& extension : offered) {
    const std::string_view name = extension.extensionName;
    if (name != without && (name == VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME ||
                            name == VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME ||
                            name == VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) {
      extensions.push_back(extension.extensionName);
    }
  }
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                         .queueFamilyIndex = family_,
                                         .queueCount = 1,
                                         .pQueuePriorities = &priority};
  const VkPhysicalDeviceVulkan12Features features = {
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .timelineSemaphore = VK_TRUE};
  const VkDeviceCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = &features,
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queue,
      .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
      .ppEnabledExtensionNames = extensions.data()};
  Require(vkCreateDevice(handles_.physical_device, &info, nullptr, &handles_.device));
  vkGetDeviceQueue(handles_.device, family_, 0, &queue_);
}

void Renderer::CreateLayoutsAndPools() {
  const VkDescriptorSetLayoutBinding bindings[] = {
      {0, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT},
      {1, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT}};
  set_layout_ = Create(vkCreateDescriptorSetLayout, vkDestroyDescriptorSetLayout,
                       {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                        .bindingCount = 2,
                        .pBindings = bindings});
  const VkPushConstantRange numbers = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 2 * sizeof(uint32_t)};
  layout_ = Create(vkCreatePipelineLayout, vkDestroyPipelineLayout,
                   {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                    .setLayoutCount = 1,
                    .pSetLayouts = &set_layout_,
                    .pushConstantRangeCount = 1,
                    .pPushConstantRanges = &numbers});
  const VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 2 * kMostPasses};
  sets_ = Create(vkCreateDescriptorPool, vkDestroyDescriptorPool,
                 {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                  .maxSets = kMostPasses,
                  .poolSizeCount = 1,
                  .pPoolSizes = &size});
  commands_ =
      Create(vkCreateCommandPool, vkDestroyCommandPool,
             {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family_});
}

VkPipeline Renderer::CreatePipeline(std::span<const uint32_t> code) {
  VkShaderModule shader = Create(vkCreateShaderModule, vkDestroyShaderModule,
                                 {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                  .codeSize = code.size_bytes(),
                                  .pCode = code.data()});
  const VkComputePipelineCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = shader,
                .pName = "main"},
      .layout = layout_};
  VkPipeline pipeline = VK_NULL_HANDLE;
  Require(vkCreateComputePipelines(handles_.device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline));
  cleanups_.emplace_back([=, this] { vkDestroyPipeline(handles_.device, pipeline, nullptr); });
  return pipeline;
}

VkSemaphore Renderer::CreateTimeline(VkExternalSemaphoreHandleTypeFlags exportable_as) {
  const VkExportSemaphoreCreateInfo exported = {
      .sType = VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO, .handleTypes = exportable_as};
  const VkSemaphoreTypeCreateInfo type = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                          .pNext = exportable_as != 0 ? &exported : nullptr,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  return Create(vkCreateSemaphore, vkDestroySemaphore,
                {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type});
}

Renderer::Array Renderer::CreateArray(uint32_t count,
                                      VkExternalMemoryHandleTypeFlags exportable_as) {
  const VkExternalMemoryBufferCreateInfo external = {
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO, .handleTypes = exportable_as};
  Array array = {Create(vkCreateBuffer, vkDestroyBuffer,
                        {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                         .pNext = exportable_as != 0 ? &external : nullptr,
                         .size = count * sizeof(float),
                         .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT})};
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(handles_.device, array.buffer, &needs);
  VkPhysicalDeviceMemoryProperties memory;
  vkGetPhysicalDeviceMemoryProperties(handles_.physical_device, &memory);
  // Every device has such a type.
  while ((needs.memoryTypeBits >> array.memory_type & 1) == 0 ||
         (memory.memoryTypes[array.memory_type].propertyFlags &
          VK_MEMORY_PROPERTY_HOST_COHERENT_BIT) == 0) {
    ++array.memory_type;
  }
  const VkExportMemoryAllocateInfo exported = {
      .sType = VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, .handleTypes = exportable_as};
  array.allocated = needs.size;
  array.memory = Create(vkAllocateMemory, vkFreeMemory,
                        {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                         exportable_as != 0 ? &exported : nullptr, needs.size, array.memory_type});
  Require(vkBindBufferMemory(handles_.device, array.buffer, array.memory, 0));
  void* address = nullptr;
  Require(vkMapMemory(handles_.device, array.memory, 0, VK_WHOLE_SIZE, 0, &address));
  array.values = {static_cast<float*>(address), count};
  std::ranges::fill(array.values, 0);
  return array;
}

void Renderer::Draw(VkBuffer shared, uint32_t count, uint32_t frame, Point signal) {
  Submit({draw_, shared, shared, count, frame}, {}, signal);
}

void Renderer::Add(VkBuffer shared, const Array& total, Point wait, Point signal) {
  Submit({add_, shared, total.buffer, static_cast<uint32_t>(total.values.size())}, wait, signal);
}

VkDescriptorSet Renderer::Describe(const Pass& pass) const {
  const VkDescriptorSetAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                           .descriptorPool = sets_,
                                           .descriptorSetCount = 1,
                                           .pSetLayouts = &set_layout_};
  VkDescriptorSet set = VK_NULL_HANDLE;
  Require(vkAllocateDescriptorSets(handles_.device, &one, &set));
  const VkDescriptorBufferInfo buffers[] = {{pass.shared, 0, VK_WHOLE_SIZE},
                                            {pass.to, 0, VK_WHOLE_SIZE}};
  const VkWriteDescriptorSet write = {.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                      .dstSet = set,
                                      .descriptorCount = 2,
                                      .descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
                                      .pBufferInfo = buffers};
  vkUpdateDescriptorSets(handles_.device, 1, &write, 0, nullptr);
  return set;
}

VkCommandBuffer Renderer::Record(const Pass& pass) const {
  const VkCommandBufferAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                           .commandPool = commands_,
                                           .commandBufferCount = 1};
  VkCommandBuffer commands = VK_NULL_HANDLE;
  Require(vkAllocateCommandBuffers(handles_.device, &one, &commands));
  const VkCommandBufferBeginInfo begin = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  Require(vkBeginCommandBuffer(commands, &begin));
  HandOver(commands, pass.shared, VK_QUEUE_FAMILY_EXTERNAL, family_);
  VkDescriptorSet set = Describe(pass);
  const std::array numbers = {pass.count, pass.frame};
  vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pass.pipeline);
  vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout_, 0, 1, &set, 0,
                          nullptr);
  vkCmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof numbers,
                     numbers.data());
  vkCmdDispatch(commands, (pass.count + kWorkgroup - 1) / kWorkgroup, 1, 1);
  HandOver(commands, pass.shared, family_, VK_QUEUE_FAMILY_EXTERNAL);
  Require(vkEndCommandBuffer(commands));
  return commands;
}

void Renderer::Submit(const Pass& pass, Point wait, Point signal) const {
  VkCommandBuffer commands = Record(pass);
  const uint32_t waits = wait.semaphore != VK_NULL_HANDLE;
  const uint32_t signals = signal.semaphore != VK_NULL_HANDLE;
  const VkTimelineSemaphoreSubmitInfo values = {
      .sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
      .waitSemaphoreValueCount = waits,
      .pWaitSemaphoreValues = &wait.value,
      .signalSemaphoreValueCount = signals,
      .pSignalSemaphoreValues = &signal.value};
  const VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                             .pNext = &values,
                             .waitSemaphoreCount = waits,
                             .pWaitSemaphores = &wait.semaphore,
                             .pWaitDstStageMask = &kAnyStage,
                             .commandBufferCount = 1,
                             .pCommandBuffers = &commands,
                             .signalSemaphoreCount = signals,
                             .pSignalSemaphores = &signal.semaphore};
  Require(vkQueueSubmit(queue_, 1, &info, VK_NULL_HANDLE));
}

uint64_t Renderer::Wait(Point point) const {
  const VkSemaphoreWaitInfo info = {.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                    .semaphoreCount = 1,
                                    .pSemaphores = &point.semaphore,
                                    .pValues = &point.value};
  Require(vkWaitSemaphores(handles_.device, &info, UINT64_MAX));
  uint64_t value = 0;
  Require(vkGetSemaphoreCounterValue(handles_.device, point.semaphore, &value));
  return value;
}
