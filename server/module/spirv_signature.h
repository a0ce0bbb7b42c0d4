// What one entry point of a SPIR-V file takes.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"
#include "server/module/spirv_file.h"

namespace shunter::module {

struct PushConstant {
  uint64_t offset = 0;
  uint32_t size = 0;
  // Otherwise an integer, signed or not.
  bool floating = false;

  bool operator==(const PushConstant&) const = default;
};

struct SpirvSignature {
  hal::SpirvInterface interface;
  // One more than the file's highest binding, used or not.
  uint32_t declared_buffers = 0;
  std::set<uint32_t> written_bindings;
  // Each number of the block, by offset. Nothing if the entry point uses no block though the file
  // has one, which may then be another entry point's.
  std::optional<std::vector<PushConstant>> push_constants;
};

// Refuses resources that the module format cannot bind.
absl::StatusOr<SpirvSignature> FindSignature(const SpirvFile& file, const std::string& symbol);

}  // namespace shunter::module
