// ONNX models on the card, through ONNX Runtime's CUDA provider.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/hal/device.h"
#include "backends/onnx/runtime.h"
#include "base/task_runner.h"

namespace shunter::cuda {

// A run holds its thread until the card has finished, so each lane is a thread. The streams belong
// to the models, since the provider takes one when a model is loaded.
class ModelLanes {
 public:
  ModelLanes(Context& context, uint32_t first_lane, uint32_t count, std::function<void()> wake)
      : context_(context), first_lane_(first_lane), wake_(std::move(wake)), lanes_(count) {}

  // As in hal::Device.
  absl::StatusOr<std::unique_ptr<hal::Model>> Load(const hal::ModelSource& source);
  hal::Ticket Issue(uint32_t lane, std::span<const hal::Operation> operations, bool timed);
  void Poll(std::vector<hal::Completion>& completions);

 private:
  struct Lane {
    uint64_t issued = 0;
    TaskRunner thread;
  };

  absl::StatusOr<const onnx::Runtime*> OpenRuntime();
  void Run(hal::Ticket ticket, std::span<const hal::Operation> operations, bool timed);

  Context& context_;
  const uint32_t first_lane_;
  const std::function<void()> wake_;

  std::mutex runtime_mutex_;
  std::unique_ptr<onnx::Runtime> runtime_;

  std::mutex mutex_;
  std::vector<hal::Completion> completions_;
  std::atomic<bool> has_completions_ = false;
  // Last, so that its threads end first.
  std::deque<Lane> lanes_;
};

}  // namespace shunter::cuda
