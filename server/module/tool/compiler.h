// Compiles kernel sources with the machine's own compilers.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// A program's path, then any arguments that always go with it.
using CommandLine = std::vector<std::string>;

// For "cpu", $CC or cc; for "cuda", $NVCC or nvcc; for "vulkan", $GLSLC or glslc. NOT_FOUND says
// what to install or set.
absl::StatusOr<CommandLine> FindCompiler(std::string_view target);

// What C sources are compiled for by default: every level that matters on this kind of machine.
std::vector<std::string> DefaultCpuArchitectures();

struct CompiledCode {
  v1::Code::Format format = v1::Code::FORMAT_UNSPECIFIED;
  std::string bytes;
};

// C becomes a shared object, CUDA a cubin and PTX, and GLSL SPIR-V. The compiler's messages go to
// stderr, its warnings only if `warn` is set.
absl::StatusOr<std::vector<CompiledCode>> Compile(std::string_view target,
                                                  const std::filesystem::path& source,
                                                  const std::string& architecture, bool warn);

}  // namespace shunter::module
