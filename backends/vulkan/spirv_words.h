// What the backend's edits of valid SPIR-V share.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

namespace shunter::vulkan {

using Words = std::vector<uint32_t>;

// The numbers are those of the SPIR-V specification.
enum SpirvOp : uint32_t {
  kOpExtension = 10,
  kOpEntryPoint = 15,
  kOpExecutionMode = 16,
  kOpCapability = 17,
  kOpTypeInt = 21,
  kOpTypeFloat = 22,
  kOpConstantTrue = 41,
  kOpConstant = 43,
  kOpSpecConstant = 50,
};

inline constexpr size_t kHeaderWords = 5;
// The word of the header that every id is below.
inline constexpr size_t kBoundWord = 3;

struct Instruction {
  uint32_t op = 0;
  Words operands;
};

inline std::vector<Instruction> Disassemble(std::span<const uint32_t> code) {
  std::vector<Instruction> instructions;
  for (auto at = code.begin() + kHeaderWords; at != code.end(); at += *at >> 16) {
    instructions.push_back({*at & 0xffff, Words(at + 1, at + (*at >> 16))});
  }
  return instructions;
}

inline void Append(const Instruction& instruction, Words& code) {
  code.push_back((instruction.operands.size() + 1) << 16 | instruction.op);
  code.insert(code.end(), instruction.operands.begin(), instruction.operands.end());
}

inline Words StringOperand(std::string_view text) {
  Words words(text.size() / sizeof(uint32_t) + 1);
  std::memcpy(words.data(), text.data(), text.size());
  return words;
}

}  // namespace shunter::vulkan
