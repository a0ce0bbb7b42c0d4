// What the module format knows about compiled kernels.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

inline constexpr std::array<const char*, 3> kTargets = {"cpu", "cuda", "vulkan"};

// One of kTargets.
std::string_view TargetOf(const v1::Code& code);

const std::string& SymbolOf(const v1::Kernel& kernel, const v1::Code& code);

absl::Status CheckArchitecture(v1::Code::Format format, const std::string& architecture);

// Checks all that can be checked without the code's bytes.
absl::Status CheckCodeFields(const v1::Code& code);

// Names that point into a code's bytes.
using Symbols = absl::flat_hash_set<std::string_view>;

// Checks that `bytes` have the code's format and that their tables lie within them, which loaders
// take on trust. Returns the functions that they export, or nothing if they have no symbol table.
// Of SPIR-V it checks only the header: see spirv_kernels.h.
absl::StatusOr<std::optional<Symbols>> CheckCodeBytes(const v1::Code& code,
                                                      std::span<const std::byte> bytes);

}  // namespace shunter::module
