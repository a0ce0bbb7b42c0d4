#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/byte_mover.h"
#include "backends/cuda/graph_cache.h"
#include "backends/cuda/kernel.h"
#include "backends/cuda/lanes.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/model_lanes.h"
#include "backends/cuda/settings.h"
#include "backends/cuda/toolbox.h"
#include "backends/cuda/tuner.h"
#include "backends/hal/device.h"

namespace shunter::cuda {

// One GPU. Issue and Poll must come from the thread that opened it.
class Device final : public hal::Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const hal::DeviceOptions& options,
                                                      Settings settings = {});
  Device(std::unique_ptr<Context> context, Settings settings, bool plain_replay);
  ~Device() override;

  const hal::DeviceInfo& info() const override { return info_; }
  absl::StatusOr<std::unique_ptr<hal::Memory>> Allocate(uint64_t size) override;
  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size) override;
  absl::StatusOr<hal::SharedMemory> ImportFd(hal::FdKind kind, int fd, uint64_t size) override;
  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportIpcHandle(std::string_view handle,
                                                               uint64_t size) override;
  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportHost(std::span<std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<hal::Memory>> LoadWeight(
      std::span<const std::byte> bytes) override;
  absl::StatusOr<std::unique_ptr<hal::Kernel>> LoadKernel(const hal::KernelSource& source) override;
  absl::StatusOr<std::unique_ptr<hal::Model>> LoadModel(const hal::ModelSource& source) override;
  absl::StatusOr<std::unique_ptr<hal::Executable>> Prepare(
      hal::Plan plan, const hal::Resources& resources) override;
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations) override;
  void Poll(std::vector<hal::Completion>& completions) override;
  absl::Status health() const override { return context_->health(); }

  const ReplayCounts& replay_counts() const { return recorder_.counts; }
  // How many library calls have had their algorithms timed.
  uint64_t timed_problems() const { return tuner_->timed_problems(); }

 private:
  absl::Status Start(const hal::DeviceOptions& options);

  // Makes a call from any thread, and notices if its failure was the loss of the device.
  template <typename Call>
  auto Guarded(const Call& call) -> decltype(call());

  absl::StatusOr<std::unique_ptr<hal::Executable>> MakeExecutable(const hal::Plan& plan,
                                                                  const hal::Resources& resources);
  absl::Status Launch(const hal::Run& run, uint32_t lane, CUstream stream);
  absl::Status Launch(const hal::Transfer& transfer, uint32_t lane, CUstream stream);
  absl::Status Launch(const hal::Clear& clear, uint32_t lane, CUstream stream);
  static absl::Status Launch(const hal::Infer& /*infer*/, uint32_t /*lane*/, CUstream /*stream*/) {
    return absl::InternalError("an ONNX model was not given a model lane");
  }

  std::unique_ptr<Context> context_;
  Settings settings_;
  bool plain_replay_;
  hal::DeviceInfo info_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<ByteMover> byte_mover_;
  KernelLoader kernel_loader_;
  std::unique_ptr<Toolbox> toolbox_;
  std::unique_ptr<Tuner> tuner_;
  // One per compute lane, then the one that they share.
  std::vector<std::unique_ptr<Arena>> arenas_;
  // Follows the latest run in the shared arena.
  Event shared_arena_free_;
  Lanes lanes_;
  Recorder recorder_;
  // Null unless ONNX Runtime has the CUDA provider.
  std::unique_ptr<ModelLanes> model_lanes_;
};

}  // namespace shunter::cuda
