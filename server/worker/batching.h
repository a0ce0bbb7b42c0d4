// How a module's calls may share the device, and which of them can run as one.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/hal/device.h"
#include "server/module/entry_point.h"
#include "server/scheduler/batcher.h"
#include "server/worker/validator.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

struct Batching {
  static Batching From(const internal::Policy& given, const hal::Capabilities& capabilities,
                       bool has_onnx);

  // Null if there is no policy.
  std::shared_ptr<const scheduler::Membership> Join(const module::EntryPoint& entry_point,
                                                    const ValidCall& call) const;

  // Of a module with no policy, the most calls with host steps that are under way at once. Each
  // holds memory of its own.
  static constexpr uint32_t kInstancesInSteps = 8;

  // For all of the module's calls with host steps, which are never batched.
  std::shared_ptr<const scheduler::Membership> in_steps;
  // Null if the calls are neither limited nor batched.
  std::shared_ptr<const scheduler::Policy> policy;
  // The rows that a batch is padded to, rising: the powers of two, the preferred sizes and the
  // most.
  std::vector<uint32_t> sizes;
  // Its ONNX models run on the device's model lanes.
  bool model_lanes = false;
};

}  // namespace shunter::worker
