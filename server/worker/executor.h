#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backends/hal/device.h"
#include "base/clock.h"
#include "base/file.h"
#include "server/scheduler/scheduler.h"
#include "server/worker/background.h"
#include "server/worker/buffer.h"
#include "server/worker/program_cache.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// Carries out requests on one device, whatever transport brought them. It holds what each
// submission uses until that submission finishes. For the scheduler thread only; it never blocks
// that thread.
class Executor : private scheduler::Scheduler::Owner {
 public:
  struct Hooks {
    std::function<void(uint64_t id, const absl::Status& status)> reply;
    // The fd that the request being handled carries.
    std::function<absl::StatusOr<UniqueFd>()> take_fd;
    // Called from other threads when Step has something to do.
    std::function<void()> wake;
  };

  // The device must have no unfinished work when the executor is destroyed.
  Executor(hal::Device& device, Hooks hooks);

  void Handle(internal::Request request, Time now);

  // Collects finished work and issues ready work. Returns whether there was any of either.
  bool Step(Time now);

  Time next_deadline() const { return scheduler_.next_deadline(); }
  bool device_busy() const { return scheduler_.device_busy(); }

 private:
  struct Work {
    v1::Submission submission;
    std::vector<std::shared_ptr<Buffer>> buffers;
    std::shared_ptr<Program> program;
    std::vector<hal::Operation> operations;
  };

  void LoadModule(uint64_t id, uint64_t key);
  void CreateBuffer(uint64_t id, const internal::CreateBuffer& create);
  void Submit(uint64_t id, internal::Submit& submit, Time now);
  absl::Status HoldBuffer(uint64_t handle, Work& work);
  absl::Status PrepareTransfer(Work& work);
  // Unless they fail, these lead to Scheduler::Prepared, now or later.
  absl::Status PrepareCall(uint64_t id, uint64_t module_key, Work& work);
  absl::Status PrepareProgram(uint64_t id, const std::shared_ptr<LoadedModule>& module);

  hal::Ticket Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) override;
  void Finish(uint64_t id, const absl::Status& status) override;

  hal::Device& device_;
  const Hooks hooks_;
  // Outlives all that it has shared.
  Background background_;
  ProgramCache programs_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Buffer>> buffers_;
  std::unordered_map<uint64_t, Work> work_;
  scheduler::Scheduler scheduler_;
  std::vector<hal::Completion> completions_;
  bool issued_ = false;
};

}  // namespace shunter::worker
