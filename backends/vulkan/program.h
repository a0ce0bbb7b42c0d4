#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "backends/hal/device.h"
#include "backends/vulkan/commands.h"
#include "backends/vulkan/pipelines.h"

namespace shunter::vulkan {

struct Launch {
  const Kernel* kernel = nullptr;
  std::array<uint32_t, 3> grid = {1, 1, 1};
  // An empty one is a null descriptor.
  std::vector<hal::Range> buffers;
  std::vector<std::byte> constants;
  // The buffers may start anywhere. Each is bound from the aligned place before it, and the first
  // constants, one word for each, are set to the distance.
  bool skewed = false;
};

// A plan that has been checked against the device, and lacks only its buffers.
struct Program final : hal::Executable {
  struct Step {
    // It depends on a step since the last barrier.
    bool barrier = false;
    std::variant<Launch, hal::Copy, hal::Fill> action;
  };

  // A lane's scratch, by lane.
  using Scratch = std::vector<std::unique_ptr<Memory>>;

  // FAILED_PRECONDITION names the command that the device cannot run. If `serial`, no commands
  // overlap.
  static absl::StatusOr<std::unique_ptr<Program>> Translate(const hal::Plan& plan,
                                                            const hal::Resources& resources,
                                                            const Card& card, Pipelines& pipelines,
                                                            bool serial);

  void Record(std::span<const hal::Span> bindings, uint32_t lane, const Commands& commands) const;

  std::vector<Step> steps;
  std::vector<hal::Plan::Binding> parameters;
  std::vector<const hal::Memory*> weights;
  std::shared_ptr<const Scratch> scratch;
  // Never used again, unlike an address.
  uint64_t id = 0;
};

}  // namespace shunter::vulkan
