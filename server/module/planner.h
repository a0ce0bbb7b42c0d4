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

// Chooses the program, evaluates it at `layout`, checks every range, lays out scratch by lifetime
// and finds the dependencies. If every output is empty the plan has no commands.
absl::StatusOr<hal::Plan> MakePlan(const Module& module, const EntryPoint& entry_point,
                                   const CallLayout& layout, std::string_view target);

}  // namespace shunter::module
