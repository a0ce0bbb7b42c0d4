// Wraps an ONNX model, with its external data, in a module. It needs no ONNX Runtime.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/module/module.h"

namespace shunter::module {

// Protobuf's own limit. A larger model keeps its weights as external data.
inline constexpr uint64_t kMaxOnnxBytes = INT32_MAX;

struct OnnxSource {
  // What errors call the module. Characters that a module's name cannot have are replaced.
  std::string_view name;
  std::span<const std::byte> model;
  // Gives a file of external data, by a path that stays within the model's folder. It is called
  // once for each, and the bytes outlive the import.
  std::function<absl::StatusOr<std::span<const std::byte>>(const std::filesystem::path&)> read;
};

// Whether a file starts as an ONNX model does, which no module does.
bool LooksLikeOnnx(std::span<const std::byte> file);

// As WriteModule. `notes` gets a line for each output that is left out.
absl::StatusOr<std::shared_ptr<const Module>> ImportOnnx(const OnnxSource& source, int fd,
                                                         std::vector<std::string>& notes);

}  // namespace shunter::module
