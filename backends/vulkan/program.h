#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backends/hal/device.h"
#include "backends/hal/scratch.h"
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
  // A VkDispatchIndirectCommand in scratch, which takes the place of `grid`.
  std::optional<hal::Range> indirect;
};

// A plan that has been checked against the device, and lacks only its buffers.
struct Program final : hal::Executable {
  struct Step {
    // It depends on a step since the last barrier.
    bool barrier = false;
    std::variant<Launch, hal::Copy, hal::Fill> action;
  };

  // FAILED_PRECONDITION names the command that the device cannot run. If `serial`, no commands
  // overlap.
  static absl::StatusOr<std::unique_ptr<Program>> Translate(const hal::Plan& plan,
                                                            const hal::Resources& resources,
                                                            const Card& card, Pipelines& pipelines,
                                                            bool serial);

  // `scratch` may be null if it needs none.
  void Record(std::span<const hal::Span> bindings, const Memory* scratch,
              const Commands& commands) const;

  std::vector<Step> steps;
  std::vector<hal::Plan::Binding> parameters;
  std::vector<const hal::Memory*> weights;
  // The plan's, and then the grids of its indirect dispatches.
  uint64_t scratch_size = 0;
  // Expires with it, so that its command buffers are not kept.
  std::shared_ptr<const int> life = std::make_shared<const int>();
  hal::Scratch::Claim claim;
  // Never used again, unlike an address.
  uint64_t id = 0;
};

}  // namespace shunter::vulkan
