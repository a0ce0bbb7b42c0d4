#include "backends/vulkan/special_values.h"

#include <algorithm>

namespace shunter::vulkan {
namespace {

// Both are named SignedZeroInfNanPreserve.
constexpr uint32_t kPreserveCapability = 4466;
constexpr uint32_t kPreserveMode = 4461;

}  // namespace

Words KeepSpecialValues(std::span<const uint32_t> code, std::span<const uint32_t> widths) {
  std::vector<Instruction> instructions = Disassemble(code);
  Words entry_points;
  Words used;
  for (const auto& [op, operands] : instructions) {
    // One function may be an entry point under several names.
    if (op == kOpEntryPoint && std::ranges::count(entry_points, operands[1]) == 0) {
      entry_points.push_back(operands[1]);
    }
    if (op == kOpTypeFloat && std::ranges::count(widths, operands[1]) != 0) {
      used.push_back(operands[1]);
    }
  }
  if (used.empty()) return {code.begin(), code.end()};

  const auto after_last = [&](uint32_t op) {
    return std::ranges::find(instructions.rbegin(), instructions.rend(), op, &Instruction::op)
        .base();
  };
  std::vector<Instruction> modes;
  for (const uint32_t entry_point : entry_points) {
    for (const uint32_t width : used) {
      modes.push_back({kOpExecutionMode, {entry_point, kPreserveMode, width}});
    }
  }
  instructions.insert(after_last(kOpEntryPoint), modes.begin(), modes.end());
  instructions.insert(after_last(kOpCapability),
                      {{kOpCapability, {kPreserveCapability}},
                       {kOpExtension, StringOperand("SPV_KHR_float_controls")}});
  Words edited(code.begin(), code.begin() + kHeaderWords);
  for (const Instruction& instruction : instructions) Append(instruction, edited);
  return edited;
}

}  // namespace shunter::vulkan
