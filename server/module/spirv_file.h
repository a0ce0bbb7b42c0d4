// A SPIR-V file, validated for Vulkan and indexed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"

namespace shunter::module {

// The numbers are those of the SPIR-V specification.
enum class SpirvOp : uint16_t {
  kExtension = 10,
  kEntryPoint = 15,
  kExecutionMode = 16,
  kCapability = 17,
  kTypeBool = 20,
  kTypeInt = 21,
  kTypeFloat = 22,
  kTypeVector = 23,
  kTypeMatrix = 24,
  kTypeArray = 28,
  kTypeStruct = 30,
  kConstant = 43,
  kSpecConstant = 50,
  kFunction = 54,
  kFunctionEnd = 56,
  kFunctionCall = 57,
  kVariable = 59,
  kStore = 62,
  kCopyMemory = 63,
  kAccessChain = 65,
  kInBoundsAccessChain = 66,
  kPtrAccessChain = 67,
  kDecorate = 71,
  kMemberDecorate = 72,
  kCopyObject = 83,
  kAtomicStore = 228,
  kAtomicExchange = 229,
  kAtomicXor = 242,
  kExecutionModeId = 331,
};

enum class SpirvDecoration : uint32_t {
  kBufferBlock = 3,
  kArrayStride = 6,
  kBuiltIn = 11,
  kBinding = 33,
  kDescriptorSet = 34,
  kOffset = 35,
};

struct SpirvFile {
  using Id = uint32_t;
  // An instruction, from its opcode's word on.
  using Words = std::span<const uint32_t>;

  struct Function {
    // The functions that it calls and the global variables that it names, with repeats.
    std::vector<Id> uses;
    // The global variables that it plainly stores to.
    std::vector<Id> writes;
  };

  // `bytes` are whole, aligned words, and outlive the result. `architecture` is a Code's.
  static absl::StatusOr<SpirvFile> Read(std::span<const std::byte> bytes,
                                        const std::string& architecture);

  static SpirvOp OpOf(Words words) { return static_cast<SpirvOp>(words[0] & 0xffff); }

  // The decoration's first operand, or 0 if it takes none.
  std::optional<uint32_t> Find(Id id, SpirvDecoration decoration) const;

  std::vector<hal::SpirvInterface::Capability> capabilities;
  std::vector<std::string> extensions;
  // Those for compute, by name.
  std::map<std::string, Id> entry_points;
  std::multimap<Id, Words> execution_modes;
  std::map<std::pair<Id, SpirvDecoration>, uint32_t> decorations;
  // By structure and member.
  std::map<std::pair<Id, uint32_t>, uint32_t> offsets;
  // Types, constants and variables.
  std::map<Id, Words> globals;
  std::map<Id, Function> functions;
};

}  // namespace shunter::module
