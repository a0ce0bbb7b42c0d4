#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "backends/hal/device.h"

namespace shunter::fake {

// As a GPU is, and as the CPU backend is.
inline constexpr hal::Capabilities kChaining = {.compute_lanes = 2, .chains_work = true};
inline constexpr hal::Capabilities kPlain = {.compute_lanes = 2, .shares_host_memory = true};

// A device in host memory whose work ends only when a test says so. It fails the test if its caller
// breaks the interface's rules. It carries out copies and fills, and skips other commands.
class Device : public hal::Device {
 public:
  explicit Device(const hal::Capabilities& capabilities);

  const hal::DeviceInfo& info() const override { return info_; }
  absl::StatusOr<std::unique_ptr<hal::Memory>> Allocate(uint64_t size) override;
  // Its fd only stands in for one.
  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size) override;
  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportHost(std::span<std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<hal::Memory>> LoadWeight(
      std::span<const std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<hal::Kernel>> LoadKernel(const hal::KernelSource& source) override;
  absl::StatusOr<std::unique_ptr<hal::Executable>> Prepare(
      hal::Plan plan, const hal::Resources& resources) override;
  // A flow stops after three stages, as a real one does when its time is up.
  absl::StatusOr<std::unique_ptr<hal::Executable>> PrepareFlow(const hal::Flow& flow) override;
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations) override;
  void Poll(std::vector<hal::Completion>& completions) override;
  absl::Status health() const override { return health_; }

  // The work that could end now: the oldest on each lane, if its waits have ended.
  std::vector<hal::Ticket> Runnable() const;
  // Ends one of those. Its operations are carried out only if `status` is OK.
  void End(hal::Ticket ticket, absl::Status status = absl::OkStatus());

  // As a GPU's fault does: the loss shows at once, and the failed work only after another Poll.
  void Lose(absl::Status cause) { health_ = std::move(cause); }

  // Allocations beyond this are refused.
  static constexpr uint64_t kMemoryBytes = 1 << 20;
  std::atomic<uint64_t> bytes_allocated = 0;
  std::atomic<int> weights_loaded = 0;
  std::atomic<int> plans_prepared = 0;
  std::atomic<int> flows_prepared = 0;

 private:
  struct Work {
    std::vector<hal::Ticket> waits;
    std::span<const hal::Operation> operations;
  };
  struct Lane {
    std::deque<Work> running;
    std::vector<hal::Completion> unpolled;
    uint64_t ended = 0;
  };

  hal::DeviceInfo info_;
  absl::Status health_;
  std::vector<Lane> lanes_;
};

}  // namespace shunter::fake
