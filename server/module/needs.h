// The parts of a module that one device has to load.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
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
  // Kernels for the CPU, by name.
  std::map<std::string, hal::KernelSource> plugins;
  std::vector<std::optional<std::span<const std::byte>>> weights;
  std::vector<std::pair<const EntryPoint*, hal::ModelSource>> models;
};

// FAILED_PRECONDITION if the module has no program for the device, or uses a library call that the
// device lacks. INVALID_ARGUMENT if the device would be given bad SPIR-V.
absl::StatusOr<Needs> ListNeeds(const Module& module, const hal::DeviceInfo& device);

}  // namespace shunter::module
