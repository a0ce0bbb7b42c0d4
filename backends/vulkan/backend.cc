#include "backends/vulkan/backend.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "backends/hal/budget.h"
#include "backends/hal/scratch_turns.h"
#include "backends/vulkan/allocator.h"
#include "backends/vulkan/lanes.h"
#include "backends/vulkan/pipelines.h"
#include "backends/vulkan/program.h"
#include "backends/vulkan/semaphore.h"

namespace shunter::vulkan {
namespace {

class Device final : public hal::Device {
 public:
  Device(std::unique_ptr<Context> context, const hal::DeviceOptions& options)
      : context_(std::move(context)),
        plain_replay_(options.plain_replay),
        budget_(options.memory_budget),
        lanes_(*context_) {}

  absl::Status Start(const hal::DeviceOptions& options) {
    ASSIGN_OR_RETURN(allocator_, Allocator::Create(*context_, budget_));
    ASSIGN_OR_RETURN(pipelines_, Pipelines::Create(*context_, options.cache_directory));
    const Card& card = context_->card();
    info_ = {
        .target = "vulkan",
        .description = card.name + (card.software ? ", in software" : ""),
        .uuid = card.uuid,
        .architecture = card.architecture(),
        .memory_bytes = allocator_->device_bytes(),
        .numa_node = card.numa_node,
        .capabilities = {.compute_lanes = static_cast<uint32_t>(context_->lane_queues().size() - 1),
                         .chains_work = true,
                         .shares_host_memory = card.unified,
                         // Polling is quicker, but would take a core from a software device.
                         .wakes = card.software,
                         .gemm_16_bit = card.Has(kStorageBuffer16BitAccess),
                         .gemm_f64 = card.Has(kFloat64),
                         .has_limits = true,
                         .dispatches_indirectly = true,
                         .urgent_lanes = static_cast<uint32_t>(
                             std::ranges::count_if(context_->lane_queues(), &Queue::urgent))},
        .software = card.software,
        .driver_uuid = card.driver_uuid};
    scratch_.emplace(hal::Scratch::Limits{info_.capabilities.compute_lanes, info_.memory_bytes},
                     budget_, [this](uint32_t /*slot*/, uint64_t size) { return Allocate(size); });
    turns_.emplace(*scratch_, info_.capabilities.urgent_lanes);
    return lanes_.Open(allocator_->patterns(), plain_replay_,
                       info_.capabilities.wakes ? options.wake : nullptr);
  }

  const hal::DeviceInfo& info() const override { return info_; }
  absl::Status health() const override { return context_->health(); }

  absl::StatusOr<std::unique_ptr<hal::Memory>> Allocate(uint64_t size) override {
    return allocator_->AllocateZeroed(size);
  }
  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size) override {
    return allocator_->AllocateShared(size);
  }
  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportVulkanFd(int fd, uint64_t size,
                                                              uint32_t memory_type) override {
    return allocator_->ImportFd(fd, size, memory_type);
  }
  absl::StatusOr<hal::SharedSemaphore> ShareSemaphore(const UniqueFd& fd) override {
    return vulkan::ShareSemaphore(*context_, fd);
  }
  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportHost(std::span<std::byte> bytes) override {
    return allocator_->ImportHost(bytes);
  }
  absl::StatusOr<std::unique_ptr<hal::Memory>> LoadWeight(
      std::span<const std::byte> bytes) override {
    return allocator_->AllocateCopy(bytes);
  }
  absl::StatusOr<std::unique_ptr<hal::Kernel>> LoadKernel(
      const hal::KernelSource& source) override {
    return pipelines_->Load(source);
  }

  absl::Status CheckLimits(const hal::Plan& plan, const hal::Resources& resources) override {
    const auto program =
        Program::Translate(plan, resources, context_->card(), *pipelines_, plain_replay_);
    RETURN_IF_ERROR(WithContext(program.status(), plan.label));
    return WithContext(allocator_->CheckSize((*program)->scratch_size), plan.label + ": scratch");
  }

  absl::StatusOr<std::unique_ptr<hal::Executable>> Prepare(
      hal::Plan plan, const hal::Resources& resources) override {
    auto program =
        Program::Translate(plan, resources, context_->card(), *pipelines_, plain_replay_);
    RETURN_IF_ERROR(WithContext(program.status(), plan.label));
    auto claim = scratch_->Reserve((*program)->scratch_size);
    RETURN_IF_ERROR(WithContext(claim.status(), plan.label + ": scratch"));
    (*program)->claim = *std::move(claim);
    (*program)->id = ++programs_;
    // Here, since by now all of a module's kernels are compiled, and a worker ends without warning.
    pipelines_->Save();
    return program;
  }

  void Trim() override {
    scratch_->Trim();
    allocator_->Trim();
  }
  absl::StatusOr<hal::Budget::Charge> Reserve(uint64_t bytes) override {
    return budget_.Take(bytes);
  }
  uint64_t bytes_in_use() const override { return budget_.used(); }
  void TimeWork(bool on) override { lanes_.TimeWork(on, *allocator_); }

  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations) override {
    uint64_t scratch_size = 0;
    for (const hal::Operation& operation : operations) {
      if (const auto* run = std::get_if<hal::Run>(&operation)) {
        scratch_size = std::max(scratch_size, static_cast<Program&>(*run->executable).scratch_size);
      }
    }
    if (scratch_size == 0) return lanes_.Issue(lane, waits, operations, nullptr);
    const auto turn = turns_->Take(lanes_.next(lane), scratch_size, waits);
    return lanes_.Issue(lane, turn.waits, operations, static_cast<const Memory*>(turn.memory));
  }

  void Poll(std::vector<hal::Completion>& completions) override {
    const size_t before = completions.size();
    lanes_.Poll(completions);
    turns_->Retire(std::span(completions).subspan(before));
  }

 private:
  const std::unique_ptr<Context> context_;
  const bool plain_replay_;
  hal::DeviceInfo info_;
  hal::Budget budget_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<Pipelines> pipelines_;
  std::atomic<uint64_t> programs_ = 0;
  std::optional<hal::Scratch> scratch_;
  std::optional<hal::ScratchTurns> turns_;
  Lanes lanes_;
};

absl::StatusOr<uint32_t> CountDevices() {
  ASSIGN_OR_RETURN(const std::unique_ptr<Instance> instance, Instance::Open());
  return instance->devices().size();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the interface's.
absl::StatusOr<std::unique_ptr<hal::Device>> OpenDevice(hal::DeviceOptions options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Context> context,
                   Context::Open(options.index, options.urgent_lanes));
  auto device = std::make_unique<Device>(std::move(context), options);
  RETURN_IF_ERROR(device->Start(options));
  return device;
}

}  // namespace

std::shared_ptr<void> WarmUp() { return Instance::Open().value_or(nullptr); }

hal::Backend GetBackend() {
  return {.target = "vulkan", .count_devices = CountDevices, .open = OpenDevice};
}

}  // namespace shunter::vulkan
