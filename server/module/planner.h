// Turns a module into what one device needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "server/module/module.h"
#include "server/module/script.h"

namespace shunter::module {

inline constexpr char kNoOnnxHere[] =
    "an ONNX model runs on cpu devices, and on cuda devices only if SHUNTER_ONNXRUNTIME names the "
    "library of onnxruntime-gpu 1.32 or later";

// The kernels and weights that a target's programs name, at their places in the manifest, which are
// the indices that plans use. The bytes point into the Module.
struct Needs {
  std::vector<std::optional<hal::KernelSource>> kernels;
  std::vector<std::optional<std::span<const std::byte>>> weights;
  std::vector<std::pair<const EntryPoint*, hal::ModelSource>> models;
};

// FAILED_PRECONDITION if the module has no program for the device, or uses a library call that the
// device lacks. INVALID_ARGUMENT if the device would be given bad SPIR-V.
absl::StatusOr<Needs> ListNeeds(const Module& module, const hal::DeviceInfo& device);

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

// Evaluates the stage, checks every range, lays out scratch by lifetime and finds the dependencies.
absl::StatusOr<StagePlan> PlanStage(const Module& module, const EntryPoint& entry_point,
                                    const CallLayout& layout, const StageAt& at);

// Chooses the program and plans its one stage. FAILED_PRECONDITION if it has host steps.
absl::StatusOr<hal::Plan> MakePlan(const Module& module, const EntryPoint& entry_point,
                                   const CallLayout& layout, std::string_view target);

}  // namespace shunter::module
