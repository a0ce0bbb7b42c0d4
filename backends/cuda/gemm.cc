#include "backends/cuda/gemm.h"

#include "absl/strings/str_format.h"
#include "backends/cuda/hopper_product.h"
#include "backends/cuda/staging.h"

namespace shunter::cuda {
namespace {

// A batch that shares one `b` and whose rows follow on is one tall product, which is faster.
void FoldBatch(Operands& operands) {
  const Shape shape = operands[kOut].shape;
  if (shape[0] == 1 || operands[kRight].strides[0] != 0) return;
  Operands folded = operands;
  folded[kRight].shape[0] = 1;
  for (Slot slot : {kLeft, kExtra, kBias, kOut}) {
    if (!folded.has(slot)) continue;
    Tensor& tensor = folded[slot];
    if (shape[1] == 1) tensor.strides[1] = tensor.strides[0];
    if (tensor.strides[0] != shape[1] * tensor.strides[1]) return;
    tensor.shape[0] = 1;
    tensor.shape[1] *= shape[0];
  }
  operands = folded;
}

// A copy whose rows are aligned.
Tensor Padded(const Tensor& matrix) {
  const bool transposed = matrix.shape[2] > 1 && matrix.strides[2] != 1;
  Tensor padded = TemporaryLike(matrix, transposed ? Shape{1, 2, 0} : Shape{2, 1, 0}, kVectorBytes);
  if (matrix.strides[0] == 0) padded.strides[0] = 0;
  return padded;
}

// Keeps the activations that cuBLASLt computes to the precision of the type.
Operands WithExactEpilogue(Operands operands) {
  if (operands.activation == hal::Activation::kGelu ||
      (operands.activation == hal::Activation::kGeluTanh && !operands.is_16_bit())) {
    operands.activation = hal::Activation::kIdentity;
  }
  return operands;
}

}  // namespace

Problem GemmProblem(Toolbox& toolbox, Operands operands, double alpha) {
  FoldBatch(operands);
  Problem problem = {absl::StrFormat("gemm %s alpha=%.17g cublaslt=%d", operands.Describe(), alpha,
                                     CublasLtVersion()),
                     operands};
  if (operands[kLeft].Elements() == 0) {
    problem.families = {EpilogueOnly(toolbox.jit, operands)};
    return problem;
  }
  const auto add = [&](const char* name, int tier, const Operands& core) {
    problem.families.push_back(Staged(name, tier, toolbox.jit, operands, core,
                                      [&toolbox, alpha](const Operands& part, const auto& wanted) {
                                        return toolbox.cublaslt.Build(part, alpha, wanted);
                                      }));
  };
  const Operands fused = WithExactEpilogue(operands);
  add("cublaslt", 0, fused);
  AddHopperProducts(toolbox, {operands, alpha}, problem.families);

  // Tensor cores are several times faster on aligned rows, which can be worth a copy.
  const auto unaligned = [&](Slot slot) { return operands[slot].RowAlignment() < kVectorBytes; };
  if (operands.is_16_bit() && (unaligned(kLeft) || unaligned(kRight) || unaligned(kOut))) {
    Operands padded = unaligned(kOut) ? WithoutEpilogue(operands) : fused;
    for (Slot slot : {kLeft, kRight, kOut}) {
      if (unaligned(slot)) padded[slot] = Padded(operands[slot]);
    }
    add("cublaslt_padded", 0, padded);
  }

  Operands bare = WithoutEpilogue(operands);
  add("cublaslt_bare", 1, bare);
  for (Slot slot : {kLeft, kRight, kOut}) bare[slot] = Padded(operands[slot]);
  add("cublaslt_staged", 2, bare);
  return problem;
}

}  // namespace shunter::cuda
