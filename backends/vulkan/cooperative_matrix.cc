#include "backends/vulkan/cooperative_matrix.h"

#include <algorithm>
#include <array>
#include <set>

namespace shunter::vulkan {
namespace {

// VkCooperativeMatrixPropertiesKHR.
struct MatrixShape {
  uint32_t type = 1000506001;
  void* next = nullptr;
  // M, N and K.
  std::array<uint32_t, 3> sizes = {};
  // Of A, B, C and the result: 0 is f16, and 1 is f32.
  std::array<uint32_t, 4> elements = {};
  VkBool32 saturates = VK_FALSE;
  uint32_t scope = 0;
};

constexpr uint32_t kSubgroupScope = 3;
constexpr uint32_t kNvidiaCapability = 5357;
constexpr uint32_t kKhronosCapability = 6022;
// Each form numbers its instructions in this order, from its own first opcode.
enum MatrixOp : uint32_t { kMatrixType, kMatrixLoad, kMatrixStore, kMatrixMultiplyAdd };
constexpr uint32_t kFirstNvidiaOp = 5358;
constexpr uint32_t kFirstKhronosOp = 4456;
enum MatrixUse : uint32_t { kLeftOperand, kRightOperand, kMatrixOfSums };

}  // namespace

bool MultipliesF16Matrices(const Instance& instance, VkPhysicalDevice device) {
  const auto list = reinterpret_cast<VkResult (*)(VkPhysicalDevice, uint32_t*, MatrixShape*)>(
      instance.Find("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  uint32_t count = 0;
  if (list == nullptr || list(device, &count, nullptr) != VK_SUCCESS) return false;
  std::vector<MatrixShape> shapes(count);
  if (list(device, &count, shapes.data()) != VK_SUCCESS) return false;
  return std::ranges::any_of(shapes, [](const MatrixShape& shape) {
    return shape.sizes == std::array{16U, 16U, 16U} &&
           shape.elements == std::array{0U, 0U, 1U, 1U} && shape.scope == kSubgroupScope;
  });
}

Words ToKhronosMatrices(std::span<const uint32_t> code) {
  Words edited(code.begin(), code.begin() + kHeaderWords);
  // The ids of new constants 0, 1 and 2, for uses and layouts.
  const uint32_t numbers = edited[kBoundWord];
  edited[kBoundWord] += 3;
  std::set<uint32_t> f32_types;
  std::set<uint32_t> specialized;
  std::set<uint32_t> truths;
  for (Instruction& instruction : Disassemble(code)) {
    auto& [op, operands] = instruction;
    if (op == kOpCapability && operands[0] == kNvidiaCapability) operands[0] = kKhronosCapability;
    if (op == kOpExtension && operands == StringOperand("SPV_NV_cooperative_matrix")) {
      operands = StringOperand("SPV_KHR_cooperative_matrix");
    }
    if (op == kOpTypeFloat && operands[1] == 32) f32_types.insert(operands[0]);
    if (op == kOpSpecConstant) specialized.insert(operands[1]);
    if (op == kOpConstantTrue) truths.insert(operands[1]);

    const uint32_t kind = op - kFirstNvidiaOp;
    if (kind <= kMatrixMultiplyAdd) op = kFirstKhronosOp + kind;
    if (kind == kMatrixType) {
      operands.push_back(numbers + (f32_types.contains(operands[1])     ? kMatrixOfSums
                                    : specialized.contains(operands[4]) ? kRightOperand
                                                                        : kLeftOperand));
    } else if (kind == kMatrixLoad || kind == kMatrixStore) {
      // A stride and whether it is column-major become a layout and the stride.
      const size_t at = kind == kMatrixLoad ? 3 : 2;
      const bool by_columns = truths.contains(operands[at + 1]);
      operands[at + 1] = std::exchange(operands[at], numbers + (by_columns ? 1 : 0));
    }
    Append(instruction, edited);
    if (op == kOpTypeInt && operands[1] == 32 && operands[2] == 0) {
      for (uint32_t i = 0; i < 3; ++i) Append({kOpConstant, {operands[0], numbers + i, i}}, edited);
    }
  }
  return edited;
}

}  // namespace shunter::vulkan
