#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>

#include "backends/hal/kernel.h"
#include "backends/vulkan/context.h"
#include "base/data_type.h"
#include "kernels/vulkan/gemm.h"

namespace shunter::vulkan {

struct Kernel final : hal::Kernel {
  uint32_t buffers = 0;
  uint32_t push_constant_bytes = 0;
  Owned<VkDescriptorSetLayout> bindings;
  Owned<VkPipelineLayout> layout;
  Owned<VkPipeline> pipeline;
};

// Compiles kernels, through a cache that lasts from one worker to the next. Thread-safe.
class Pipelines {
 public:
  // `directory` may be empty.
  static absl::StatusOr<std::unique_ptr<Pipelines>> Create(Context& context,
                                                           const std::filesystem::path& directory);
  explicit Pipelines(Context& context) : context_(context) {}

  // The newest form that the device can run.
  absl::StatusOr<std::unique_ptr<Kernel>> Load(const hal::KernelSource& source);

  // Compiled when it is first asked for, and kept. The device's Capabilities allow the type.
  absl::StatusOr<const Kernel*> Gemm(DataType type);
  // Likewise, for a card that has_matrices.
  absl::StatusOr<const Kernel*> MatrixGemm(MatrixGemmLayout layout);
  // Likewise, for any card.
  absl::StatusOr<const Kernel*> Clamp();

  // Writes the cache, if anything has been compiled since it last was. A failure is only logged.
  void Save();

 private:
  // A `subgroup_size` of 0 leaves it to the driver.
  absl::StatusOr<std::unique_ptr<Kernel>> Compile(const hal::KernelCode& code,
                                                  uint32_t subgroup_size = 0);

  Context& context_;
  std::filesystem::path path_;
  Owned<VkPipelineCache> cache_;
  std::atomic<bool> compiled_ = false;

  std::mutex file_mutex_;
  // Of the driver's data, as the file holds it.
  size_t saved_hash_ = 0;

  std::mutex built_in_mutex_;
  std::array<std::unique_ptr<Kernel>, 4> gemms_;
  std::array<std::unique_ptr<Kernel>, 4> matrix_gemms_;
  std::unique_ptr<Kernel> clamp_;
};

}  // namespace shunter::vulkan
