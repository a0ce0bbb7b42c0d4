// Turns an entry point at one shape into what a device runs.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "server/module/module.h"
#include "server/module/script.h"

namespace shunter::module {

// The device that a plan is for.
struct Target {
  static Target Of(const hal::DeviceInfo& device) {
    return {device.target, device.capabilities.chains_tiles};
  }

  std::string_view name;
  bool chains_tiles = false;
};

bool OutputsAreEmpty(const CallLayout& layout);

// The first program for the target whose `when` holds.
absl::StatusOr<const v1::Program*> FindProgram(const EntryPoint& entry_point,
                                               const CallLayout& layout, std::string_view target);

// The program that a call runs. Null if nothing need run: every output is empty, and no value
// could fail the call.
absl::StatusOr<const v1::Program*> ChooseProgram(const EntryPoint& entry_point,
                                                 const CallLayout& layout, std::string_view target);

struct StageAt {
  const Script* script = nullptr;
  uint32_t stage = 0;
  // For each of the script's names.
  Shape values;
};

// What the host does for a stage, besides running its plan.
struct HostStep {
  struct Kept {
    uint32_t buffer = 0;
    uint64_t size = 0;
  };

  // The plan's bindings after the inputs and the outputs.
  std::vector<Kept> kept;
  // The elements of its reads, and then that of its test. Each lies in a binding.
  std::vector<hal::View> fetches;
  // If the test is a loop's.
  int64_t cap = 0;
};

struct StagePlan {
  hal::Plan plan;
  HostStep step;
};

// Evaluates the stage and the functions that it calls, checks every range, lays out scratch by
// lifetime and finds the dependencies.
absl::StatusOr<StagePlan> PlanStage(const Module& module, const EntryPoint& entry_point,
                                    const CallLayout& layout, const StageAt& at, Target target);

// Chooses the program and plans its one stage. FAILED_PRECONDITION if it has host steps.
absl::StatusOr<hal::Plan> MakePlan(const Module& module, const EntryPoint& entry_point,
                                   const CallLayout& layout, Target target);

}  // namespace shunter::module
