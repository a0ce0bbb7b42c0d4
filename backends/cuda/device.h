#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "backends/cuda/arena.h"
#include "backends/cuda/byte_mover.h"
#include "backends/cuda/flow_graph.h"
#include "backends/cuda/graph_cache.h"
#include "backends/cuda/kernel.h"
#include "backends/cuda/lanes.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/model_lanes.h"
#include "backends/cuda/settings.h"
#include "backends/cuda/toolbox.h"
#include "backends/cuda/tuner.h"
#include "backends/cuda/yield_points.h"
#include "backends/hal/budget.h"
#include "backends/hal/device.h"
#include "backends/hal/scratch_turns.h"

namespace shunter::cuda {

// One GPU. Issue and Poll must come from the thread that opened it.
class Device final : public hal::Device {
 public:
  static absl::StatusOr<std::unique_ptr<Device>> Open(const hal::DeviceOptions& options,
                                                      Settings settings = {});
  Device(std::unique_ptr<Context> context, Settings settings, const hal::DeviceOptions& options);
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
  absl::StatusOr<std::unique_ptr<hal::Executable>> PrepareFlow(const hal::Flow& flow) override;
  void Trim() override;
  absl::StatusOr<hal::Budget::Charge> Reserve(uint64_t bytes) override {
    return budget_.Take(bytes);
  }
  uint64_t bytes_in_use() const override { return budget_.used(); }
  void TimeWork(bool on) override { timing_ = on; }
  void YieldWork(std::optional<Duration> expected) override {
    expected_ = expected.value_or(Duration());
  }
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                    std::span<const hal::Operation> operations) override;
  void Poll(std::vector<hal::Completion>& completions) override;
  absl::Status health() const override { return context_->health(); }

  ReplayCounts replay_counts() const override { return recorder_.counts; }
  // How many library calls have had their algorithms timed.
  uint64_t timed_problems() const { return tuner_->timed_problems(); }

 private:
  absl::Status Start(const hal::DeviceOptions& options);
  absl::Status StartUrgentLanes();
  void UpdateHold();

  // Makes a call from any thread, and notices if its failure was the loss of the device.
  template <typename Call>
  auto Guarded(const Call& call) -> decltype(call());

  absl::StatusOr<std::unique_ptr<hal::Executable>> MakeExecutable(const hal::Plan& plan,
                                                                  const hal::Resources& resources);
  absl::StatusOr<std::unique_ptr<hal::Executable>> MakeFlow(const hal::Flow& flow);
  absl::Status Launch(const hal::Run& run, const Manner& manner, CUstream stream);
  absl::Status Launch(const hal::Transfer& transfer, const Manner& manner, CUstream stream);
  absl::Status Launch(const hal::Clear& clear, const Manner& manner, CUstream stream);
  static absl::Status Launch(const hal::Infer& /*infer*/, const Manner& /*manner*/,
                             CUstream /*stream*/) {
    return absl::InternalError("an ONNX model was not given a model lane");
  }

  std::unique_ptr<Context> context_;
  Settings settings_;
  bool plain_replay_;
  bool timing_ = false;
  Duration expected_ = {};
  hal::DeviceInfo info_;
  hal::Budget budget_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<ByteMover> byte_mover_;
  // Null unless there are urgent lanes.
  std::unique_ptr<YieldPoint> yield_point_;
  Holding holding_{settings_.compute_lanes, settings_.copy_lane()};
  KernelLoader kernel_loader_;
  std::unique_ptr<Toolbox> toolbox_;
  std::unique_ptr<Tuner> tuner_;
  std::mutex flow_mutex_;
  // Loaded for the first flow.
  std::unique_ptr<FlowKernels> flow_kernels_;
  // One for each slot of `scratch_`.
  std::vector<std::unique_ptr<Arena>> arenas_;
  hal::Scratch scratch_;
  hal::ScratchTurns turns_{scratch_, settings_.urgent_lanes};
  Lanes lanes_;
  Recorder recorder_;
  // Null unless ONNX Runtime has the CUDA provider.
  std::unique_ptr<ModelLanes> model_lanes_;
};

}  // namespace shunter::cuda
