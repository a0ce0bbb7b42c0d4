#include "backends/cuda/cublaslt.h"

#include <cublasLt.h>

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"

#define SHUNTER_CUBLASLT_FUNCTIONS(X)      \
  X(cublasLtCreate)                        \
  X(cublasLtDestroy)                       \
  X(cublasLtGetStatusName)                 \
  X(cublasLtGetVersion)                    \
  X(cublasLtMatmul)                        \
  X(cublasLtMatmulAlgoConfigGetAttribute)  \
  X(cublasLtMatmulAlgoGetHeuristic)        \
  X(cublasLtMatmulDescInit_internal)       \
  X(cublasLtMatmulDescSetAttribute)        \
  X(cublasLtMatmulPreferenceInit_internal) \
  X(cublasLtMatmulPreferenceSetAttribute)  \
  X(cublasLtMatrixLayoutInit_internal)     \
  X(cublasLtMatrixLayoutSetAttribute)

#define CUBLASLT_CALL(function, ...) Check(Functions()->function(__VA_ARGS__), #function)

namespace shunter::cuda {
namespace {

constexpr int kMostCandidates = 16;
constexpr uint64_t kMostWorkspace = uint64_t{32} << 20;

struct Table {
  SHUNTER_CUBLASLT_FUNCTIONS(SHUNTER_DECLARE_FUNCTION)
};

const absl::StatusOr<Table>& Functions() {
  static const auto functions = []() -> absl::StatusOr<Table> {
    SharedLibrary library("libcublasLt.so.13");
    Table table;
    SHUNTER_CUBLASLT_FUNCTIONS(SHUNTER_FIND_FUNCTION)
    RETURN_IF_ERROR(library.status());
    return table;
  }();
  return functions;
}

absl::Status Check(cublasStatus_t result, const char* action) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return {result == CUBLAS_STATUS_NOT_SUPPORTED ? absl::StatusCode::kUnimplemented
                                                : absl::StatusCode::kInternal,
          absl::StrCat(action, ": ", Functions()->cublasLtGetStatusName(result))};
}

cudaDataType TypeOf(DataType type) {
  if (type == DataType::kF16) return CUDA_R_16F;
  if (type == DataType::kBf16) return CUDA_R_16BF;
  return type == DataType::kF32 ? CUDA_R_32F : CUDA_R_64F;
}

// cuBLASLt is column-major, so it is asked for the transpose: out' = b' @ a'. A row-major matrix
// is already its own transpose there.
struct Matrix {
  cublasLtMatrixLayoutOpaque_t layout = {};
  cublasOperation_t operation = CUBLAS_OP_N;
  uint32_t alignment = 0;
};

absl::StatusOr<Matrix> MatrixOf(const Tensor& tensor) {
  Matrix matrix = {.alignment = tensor.RowAlignment()};
  size_t inner = 2;
  size_t outer = 1;
  if (tensor.shape[inner] > 1 && tensor.strides[inner] != 1) {
    std::swap(inner, outer);
    matrix.operation = CUBLAS_OP_T;
  }
  const int64_t length = tensor.shape[inner];
  const int64_t leading = tensor.shape[outer] > 1 ? tensor.strides[outer] : length;
  if ((length > 1 && tensor.strides[inner] != 1) || leading < length) {
    return absl::UnimplementedError("cuBLASLt takes no matrix whose rows overlap");
  }
  if (std::max(leading, std::ranges::max(tensor.shape)) > std::numeric_limits<int32_t>::max()) {
    return absl::UnimplementedError("cuBLASLt takes no extent or row stride above 2147483647");
  }
  const int32_t batch = tensor.shape[0];
  const int64_t batch_stride = batch > 1 ? tensor.strides[0] : 0;
  while ((leading | batch_stride) * SizeOf(tensor.type) % matrix.alignment != 0) {
    matrix.alignment /= 2;
  }
  RETURN_IF_ERROR(CUBLASLT_CALL(cublasLtMatrixLayoutInit_internal, &matrix.layout,
                                sizeof(matrix.layout), TypeOf(tensor.type), length,
                                tensor.shape[outer], leading));
  RETURN_IF_ERROR(CUBLASLT_CALL(cublasLtMatrixLayoutSetAttribute, &matrix.layout,
                                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof(batch)));
  RETURN_IF_ERROR(CUBLASLT_CALL(cublasLtMatrixLayoutSetAttribute, &matrix.layout,
                                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &batch_stride,
                                sizeof(batch_stride)));
  return matrix;
}

absl::StatusOr<cublasLtEpilogue_t> EpilogueOf(const Operands& operands) {
  const bool bias = operands.has(kBias);
  if (bias && operands[kBias].alignment < kVectorBytes) {
    return absl::UnimplementedError("cuBLASLt takes no unaligned bias");
  }
  switch (operands.activation) {
    case hal::Activation::kIdentity:
      return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    case hal::Activation::kRelu:
      return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    case hal::Activation::kGeluTanh:
      return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    default:
      return absl::UnimplementedError("cuBLASLt has no exact GELU");
  }
}

// The descriptors are plain values, so each call works on its own copy.
struct Description {
  cublasLtMatmulDescOpaque_t product = {};
  Matrix a;
  Matrix b;
  Matrix addend;
  Matrix out;
  double alpha = 1;
  bool is_double = false;
  bool has_bias = false;
  bool has_addend = false;

  template <typename Value>
  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, const Value& value) {
    return CUBLASLT_CALL(cublasLtMatmulDescSetAttribute, &product, attribute, &value,
                         sizeof(value));
  }
};

absl::StatusOr<Description> Describe(const Operands& operands, double alpha) {
  Description gemm = {.alpha = alpha,
                      .is_double = operands.type() == DataType::kF64,
                      .has_bias = operands.has(kBias),
                      .has_addend = operands.has(kExtra)};
  ASSIGN_OR_RETURN(gemm.a, MatrixOf(operands[kLeft]));
  ASSIGN_OR_RETURN(gemm.b, MatrixOf(operands[kRight]));
  ASSIGN_OR_RETURN(gemm.addend, MatrixOf(operands[gemm.has_addend ? kExtra : kOut]));
  ASSIGN_OR_RETURN(gemm.out, MatrixOf(operands[kOut]));
  ASSIGN_OR_RETURN(const cublasLtEpilogue_t epilogue, EpilogueOf(operands));
  // CUBLAS_COMPUTE_32F never rounds inputs to TF32.
  RETURN_IF_ERROR(CUBLASLT_CALL(cublasLtMatmulDescInit_internal, &gemm.product,
                                sizeof(gemm.product),
                                gemm.is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                gemm.is_double ? CUDA_R_64F : CUDA_R_32F));
  RETURN_IF_ERROR(gemm.Set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.operation));
  RETURN_IF_ERROR(gemm.Set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.operation));
  RETURN_IF_ERROR(gemm.Set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue));
  return gemm;
}

absl::StatusOr<std::vector<cublasLtMatmulHeuristicResult_t>> Suggest(cublasLtHandle_t handle,
                                                                     Description gemm) {
  cublasLtMatmulPreferenceOpaque_t preference = {};
  absl::Status status =
      CUBLASLT_CALL(cublasLtMatmulPreferenceInit_internal, &preference, sizeof(preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    status.Update(CUBLASLT_CALL(cublasLtMatmulPreferenceSetAttribute, &preference, attribute,
                                &value, sizeof(value)));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  // The other schemes add partial sums in the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.b.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.a.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.addend.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.out.alignment);
  // The heuristic looks only at this address's alignment.
  if (gemm.has_bias)
    status.Update(gemm.Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUdeviceptr{kVectorBytes}));
  RETURN_IF_ERROR(status);

  std::vector<cublasLtMatmulHeuristicResult_t> results(kMostCandidates);
  int count = 0;
  RETURN_IF_ERROR(CUBLASLT_CALL(
      cublasLtMatmulAlgoGetHeuristic, handle, &gemm.product, &gemm.b.layout, &gemm.a.layout,
      &gemm.addend.layout, &gemm.out.layout, &preference, kMostCandidates, results.data(), &count));
  results.resize(count);
  return results;
}

std::string NameOf(const cublasLtMatmulAlgo_t& algorithm) {
  std::vector<uint32_t> values;
  for (const auto attribute :
       {CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_TILE_ID, CUBLASLT_ALGO_CONFIG_STAGES_ID,
        CUBLASLT_ALGO_CONFIG_SPLITK_NUM, CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING,
        CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID}) {
    const size_t size = attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID ? 2 : 4;
    size_t written = 0;
    Functions()->cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &values.emplace_back(),
                                                      size, &written);
  }
  return absl::StrJoin(values, ".");
}

class Matmul final : public Operator {
 public:
  Matmul(cublasLtHandle_t handle, const Description& gemm,
         const cublasLtMatmulHeuristicResult_t& choice)
      : handle_(handle), gemm_(gemm), choice_(choice) {}

  uint64_t workspace_size() const override { return choice_.workspaceSize; }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr workspace,
                      const Target& target) const override {
    Description gemm = gemm_;
    if (gemm.has_bias)
      RETURN_IF_ERROR(gemm.Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[kBias]));
    const std::array<double, 2> wide = {gemm.alpha, gemm.has_addend ? 1.0 : 0.0};
    const std::array<float, 2> narrow = {static_cast<float>(wide[0]), static_cast<float>(wide[1])};
    const auto factor = [&](size_t index) {
      return gemm.is_double ? static_cast<const void*>(&wide[index]) : &narrow[index];
    };
    const auto pointer = [](CUdeviceptr address) { return reinterpret_cast<void*>(address); };
    return CUBLASLT_CALL(
        cublasLtMatmul, handle_, &gemm.product, factor(0), pointer(operands[kRight]),
        &gemm.b.layout, pointer(operands[kLeft]), &gemm.a.layout, factor(1),
        pointer(operands[gemm.has_addend ? kExtra : kOut]), &gemm.addend.layout,
        pointer(operands[kOut]), &gemm.out.layout, &choice_.algo,
        pointer(workspace_size() > 0 ? workspace : 0), workspace_size(), target.stream);
  }

 private:
  cublasLtHandle_t handle_;
  Description gemm_;
  cublasLtMatmulHeuristicResult_t choice_;
};

}  // namespace

size_t CublasLtVersion() { return Functions().ok() ? Functions()->cublasLtGetVersion() : 0; }

Candidates CublasLt::Build(const Operands& operands, double alpha, const std::string& wanted) {
  RETURN_IF_ERROR(Functions().status());
  cublasLtHandle_t handle = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (handle_ == nullptr) {
      RETURN_IF_ERROR(CUBLASLT_CALL(cublasLtCreate, &handle));
      handle_.reset(handle, Functions()->cublasLtDestroy);
    }
    handle = static_cast<cublasLtHandle_t>(handle_.get());
  }
  ASSIGN_OR_RETURN(const Description gemm, Describe(operands, alpha));
  ASSIGN_OR_RETURN(const auto results, Suggest(handle, gemm));
  std::vector<Candidate> candidates;
  for (const cublasLtMatmulHeuristicResult_t& result : results) {
    std::string name = NameOf(result.algo);
    if (result.state != CUBLAS_STATUS_SUCCESS || (!wanted.empty() && name != wanted)) continue;
    candidates.push_back({std::move(name), std::make_shared<Matmul>(handle, gemm, result)});
  }
  return candidates;
}

}  // namespace shunter::cuda
