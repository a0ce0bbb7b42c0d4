#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "backends/cuda/cudnn_api.h"
#include "backends/cuda/operands.h"

namespace shunter::cuda {

cudnnDataType_t CudnnTypeOf(DataType type);

// Builds a graph of cuDNN operations. Failures show in the result of Finish.
class OperationGraph {
 public:
  using Value = Descriptor;

  // Where a tensor's data comes from when the graph runs.
  struct Source {
    int64_t id = 0;
    // If absent, the tensor is `scalar`.
    std::optional<Slot> slot;
    float scalar = 0;
  };

  explicit OperationGraph(DataType type)
      : arithmetic_(type == DataType::kF64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT) {}

  Value Operand(Slot slot, const Tensor& tensor);
  // Of rank 4.
  Value Scalar(float value);
  // Passes between operations without being stored. By default it has the type of the arithmetic.
  Value Virtual(const Tensor& layout, std::optional<cudnnDataType_t> type = std::nullopt);

  // Each gives `out` back.
  Value Pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Value> inputs, Value out);
  Value IndexAlong(int64_t axis, const Value& like, Value out);
  Value Reduce(cudnnReduceTensorOp_t reduction, const Value& input, Value out);
  Value Matmul(const Value& a, const Value& b, Value out);
  Value Convolve(const Value& input, const Value& filter, const Window& window, Value out);

  Descriptor Finish(cudnnHandle_t handle) const;
  const std::vector<Source>& sources() const { return sources_; }

 private:
  Descriptor StartTensor(const Tensor& layout, cudnnDataType_t type);
  Descriptor StartPointwise(cudnnPointwiseMode_t mode) const;
  Value AddPointwise(Descriptor function, std::initializer_list<Value> inputs, Value out);

  cudnnDataType_t arithmetic_;
  int64_t last_id_ = 0;
  std::vector<Source> sources_;
  std::vector<Descriptor> operations_;
};

}  // namespace shunter::cuda
