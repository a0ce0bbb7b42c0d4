// Turns an entry point at one shape into what a device runs.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "server/module/module.h"
#include "server/module/pieces.h"
#include "server/module/script.h"

namespace shunter::module {

// The device that a plan is for.
struct Target {
  static Target Of(const hal::DeviceInfo& device) {
    return {device.target, device.capabilities.chains_tiles,
            device.capabilities.dispatches_indirectly};
  }

  std::string_view name;
  bool chains_tiles = false;
  bool dispatches_indirectly = false;
  // Stages come as pieces, and not as one plan.
  bool one_by_one = false;
  // With `one_by_one`: the pieces say where to look for NaNs.
  bool watches = false;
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

  // An element of a binding, whose value is clamped.
  struct Fetch {
    hal::Range range;
    DataType type = DataType::kUnspecified;
    int64_t least = INT64_MIN;
    int64_t most = INT64_MAX;
  };

  // The plan's bindings after the inputs and the outputs.
  std::vector<Kept> kept;
  // Those of its reads, and then that of its test.
  std::vector<Fetch> fetches;
  // Its action's, in bindings or weights: a host call's tensors, those that it only reads first, or
  // the bytes of a file transfer.
  std::vector<hal::View> tensors;
  // In the file.
  uint64_t position = 0;
  // If the test is a loop's.
  int64_t cap = 0;
};

struct StagePlan {
  hal::Plan plan;
  HostStep step;
  // They take the place of the plan's commands, if the target asks for that.
  std::vector<Piece> pieces;
};

// Evaluates the stage and the functions that it calls, checks every range, lays out scratch by
// lifetime and finds the dependencies.
absl::StatusOr<StagePlan> PlanStage(const Module& module, const EntryPoint& entry_point,
                                    const CallLayout& layout, const StageAt& at, Target target);

// Chooses the program and plans its one stage. FAILED_PRECONDITION if it has host steps.
absl::StatusOr<hal::Plan> MakePlan(const Module& module, const EntryPoint& entry_point,
                                   const CallLayout& layout, Target target);

}  // namespace shunter::module
