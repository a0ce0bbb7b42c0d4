#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/scheduler/batcher.h"
#include "server/worker/buffer.h"
#include "server/worker/program_cache.h"
#include "server/worker/validator.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// What a submission does, and all that it holds for that. Once ready it does not change, and any
// number of submissions can share it.
struct Work {
  // Only its call, copy or fill is used.
  v1::Submission submission;
  // The key of the module that it calls.
  uint64_t module = 0;
  std::optional<internal::Invoke> invoke;

  bool ready = false;
  // An Invoke's output that has no place has a null one.
  std::vector<std::shared_ptr<Buffer>> buffers;
  // None for an ONNX model.
  std::vector<hal::Operation> operations;

  // The rest is for a call.
  std::shared_ptr<LoadedModule> loaded;
  const module::EntryPoint* entry_point = nullptr;
  ValidCall call;
  // Null unless the module has a policy, or the call has host steps.
  std::shared_ptr<const scheduler::Membership> membership;
  // If the call has host steps, in which case it has no program of its own.
  const module::Script* script = nullptr;
  std::shared_ptr<Program> program;
  // While the program is being made.
  ProgramCache::Interest interest;
};

}  // namespace shunter::worker
