#include "backends/vulkan/backend.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>

#include "backends/vulkan/allocator.h"
#include "backends/vulkan/lanes.h"
#include "backends/vulkan/pipelines.h"
#include "backends/vulkan/program.h"
#include "backends/vulkan/semaphore.h"

namespace shunter::vulkan {
namespace {

class Device final : public hal::Device {
 public:
  Device(std::unique_ptr<Context> context, bool plain_replay)
      : context_(std::move(context)), plain_replay_(plain_replay), lanes_(*context_) {}

  absl::Status Start(const hal::DeviceOptions& options) {
    ASSIGN_OR_RETURN(allocator_, Allocator::Create(*context_));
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
                         .has_limits = true},
        .software = card.software,
        .driver_uuid = card.driver_uuid};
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
    return WithContext(allocator_->CheckSize(plan.scratch_size), plan.label + ": scratch");
  }

  absl::StatusOr<std::unique_ptr<hal::Executable>> Prepare(
      hal::Plan plan, const hal::Resources& resources) override {
    auto program =
        Program::Translate(plan, resources, context_->card(), *pipelines_, plain_replay_);
    RETURN_IF_ERROR(WithContext(program.status(), plan.label));
    auto scratch = FindScratch(plan.scratch_size);
    RETURN_IF_ERROR(WithContext(scratch.status(), plan.label + ": scratch"));
    (*program)->scratch = *std::move(scratch);
    (*program)->id = ++programs_;
    // Here, since by now all of a module's kernels are compiled, and a worker ends without warning.
    pipelines_->Save();
    return program;
  }

  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations) override {
    return lanes_.Issue(lane, waits, operations);
  }
  void Poll(std::vector<hal::Completion>& completions) override { lanes_.Poll(completions); }

 private:
  // Issue may neither wait nor fail, so every lane gets its scratch now. Programs share the
  // smallest block that will do, and blocks double, so that all of them take at most twice the
  // largest.
  absl::StatusOr<std::shared_ptr<const Program::Scratch>> FindScratch(uint64_t needed) {
    const std::lock_guard lock(scratch_mutex_);
    std::erase_if(scratch_, [](const auto& entry) { return entry.second.expired(); });
    // One that needs none should not keep a large block alive.
    const auto fits = needed == 0 ? scratch_.find(0) : scratch_.lower_bound(needed);
    if (auto known = fits == scratch_.end() ? nullptr : fits->second.lock()) return known;
    auto scratch = MakeScratch(needed == 0 ? 0 : std::bit_ceil(needed));
    return scratch.ok() ? scratch : MakeScratch(needed);
  }

  absl::StatusOr<std::shared_ptr<const Program::Scratch>> MakeScratch(uint64_t size) {
    auto scratch = std::make_shared<Program::Scratch>(info_.capabilities.compute_lanes);
    for (std::unique_ptr<Memory>& memory : *scratch) {
      ASSIGN_OR_RETURN(memory, allocator_->AllocateZeroed(size));
    }
    scratch_[size] = scratch;
    return scratch;
  }

  const std::unique_ptr<Context> context_;
  const bool plain_replay_;
  hal::DeviceInfo info_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<Pipelines> pipelines_;
  std::atomic<uint64_t> programs_ = 0;
  std::mutex scratch_mutex_;
  // By size.
  std::map<uint64_t, std::weak_ptr<const Program::Scratch>> scratch_;
  Lanes lanes_;
};

absl::StatusOr<uint32_t> CountDevices() {
  ASSIGN_OR_RETURN(const std::unique_ptr<Instance> instance, Instance::Open());
  return instance->devices().size();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is the interface's.
absl::StatusOr<std::unique_ptr<hal::Device>> OpenDevice(hal::DeviceOptions options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Context> context, Context::Open(options.index));
  auto device = std::make_unique<Device>(std::move(context), options.plain_replay);
  RETURN_IF_ERROR(device->Start(options));
  return device;
}

}  // namespace

hal::Backend GetBackend() {
  return {.target = "vulkan", .count_devices = CountDevices, .open = OpenDevice};
}

}  // namespace shunter::vulkan
