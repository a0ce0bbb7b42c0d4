#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/scheduler/batcher.h"
#include "server/worker/buffer.h"
#include "server/worker/durations.h"
#include "server/worker/program_cache.h"
#include "server/worker/residency.h"
#include "server/worker/validator.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// What a submission does, and all that it holds for that. Once ready it does not change, and any
// number of submissions can share it.
struct Work {
  // Only its work is used.
  v1::Submission submission;
  // The key of the module that it calls.
  uint64_t module = 0;
  std::optional<internal::Invoke> invoke;
  // Once it is ready, this is set only for a call that is run that way.
  v1::DebugMode debug = v1::NO_DEBUGGING;

  bool ready = false;
  // An Invoke's output that has no place has a null one.
  std::vector<std::shared_ptr<Buffer>> buffers;
  // None for an ONNX model.
  std::vector<hal::Operation> operations;
  // Some buffer is a pooled one.
  bool pooled = false;
  // RunInSteps does it, and it has a membership.
  bool in_steps = false;
  // Null unless it is in steps, or its module has a policy.
  std::shared_ptr<const scheduler::Membership> membership;

  // For a file transfer.
  std::shared_ptr<const ClientFile> file;
  hal::Span file_span;

  // The rest is for a call.
  std::shared_ptr<Resident> resident;
  std::shared_ptr<LoadedModule> loaded;
  const module::EntryPoint* entry_point = nullptr;
  ValidCall call;
  std::map<std::string, std::shared_ptr<Buffer>> attachments;
  // If the call has host steps or is debugged, in which case it has no program of its own.
  const module::Script* script = nullptr;
  std::shared_ptr<Program> program;
  // Null for a call in steps, whose time depends on its data.
  std::shared_ptr<Durations::ByPriority> estimates;
  // While the program is being made.
  ProgramCache::Interest interest;
};

}  // namespace shunter::worker
