// Passes frames from a Vulkan application's queue through a model and back, in shared buffers. It
// hands one VkSemaphore in and gets one back, and waits on the host only at the end.
//
//   shunter-example-vulkan MODULE [DEVICE]
//
// The module's entry point must take x: f32[n] and give y = 2 * x. DEVICE is by default the
// daemon's on the application's card.

#include <shunter/client.h>
#include <shunter/vulkan.h>

#include <cstdlib>
#include <iostream>

#include "renderer.h"

namespace sc = shunter::client;

namespace {

constexpr uint32_t kSize = 100'000;
constexpr uint32_t kFrames = 8;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << status << '\n';
  std::_Exit(EXIT_FAILURE);
}

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

const char* RouteOf(const sc::VulkanSemaphore& semaphore) {
  return semaphore.bridged() ? "bridged" : "by fd";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) Check(absl::InvalidArgumentError("give MODULE [DEVICE]"));
  Renderer renderer;
  const sc::Client client = Take(sc::Client::Connect());
  const sc::Vulkan vulkan = Take(sc::Vulkan::Attach(client, renderer.handles()));
  const std::string device = argc == 3 ? argv[2] : vulkan.device();
  if (device.empty()) Check(absl::NotFoundError("the daemon has no device on this card; name one"));
  const sc::Queue queue = Take(client.CreateQueue(device));

  constexpr VkBufferUsageFlags kUsage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
  const sc::VulkanBuffer x = Take(vulkan.CreateBuffer(device, kSize * sizeof(float), kUsage));
  const sc::VulkanBuffer y = Take(vulkan.CreateBuffer(device, kSize * sizeof(float), kUsage));
  const sc::Call call = {.module = argv[1],
                         .inputs = {{"x", x.buffer(), 0, sc::DataType::kF32, {kSize}}},
                         .outputs = {{"y", y.buffer()}}};

  // Each counts frames.
  const sc::Timeline drawn = Take(client.CreateTimeline());
  const sc::Timeline doubled = Take(client.CreateTimeline());
  const VkExternalSemaphoreHandleTypeFlags types = vulkan.semaphore_handle_types();
  const sc::VulkanSemaphore in =
      Take(vulkan.ImportSemaphore(renderer.CreateTimeline(types), types, drawn));
  const sc::VulkanSemaphore out = Take(vulkan.ExportTimeline(doubled));

  const Renderer::Array total = renderer.CreateArray(kSize);
  VkSemaphore added = renderer.CreateTimeline(0);
  for (uint32_t frame = 1; frame <= kFrames; ++frame) {
    renderer.Draw(x.handle(), kSize, frame, {in.handle(), frame});
    queue.Submit({.waits = {{drawn, frame}}, .operation = call, .signals = {{doubled, frame}}});
    renderer.Add(y.handle(), total, {out.handle(), frame}, {added, frame});
  }
  renderer.Wait({added, kFrames});
  // A failure lets the application's queue go on too, and shows here.
  Take(doubled.Wait(kFrames));

  uint32_t right = 0;
  for (uint32_t i = 0; i < kSize; ++i) {
    right += total.values[i] == static_cast<float>(kFrames * (2 * i + kFrames + 1));
  }
  std::cout << device << ": " << (x.in_host_memory() ? "host" : "device") << " memory, in "
            << RouteOf(in) << ", out " << RouteOf(out) << ": " << right << " of " << kSize
            << " right\n";
  return right == kSize ? EXIT_SUCCESS : EXIT_FAILURE;
}
