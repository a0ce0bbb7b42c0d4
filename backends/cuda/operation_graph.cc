#include "backends/cuda/operation_graph.h"

#include <array>

namespace shunter::cuda {

using Value = OperationGraph::Value;

cudnnDataType_t CudnnTypeOf(DataType type) {
  if (type == DataType::kF16) return CUDNN_DATA_HALF;
  if (type == DataType::kBf16) return CUDNN_DATA_BFLOAT16;
  return type == DataType::kF32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

Descriptor OperationGraph::StartTensor(const Tensor& layout, cudnnDataType_t type) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .SetIntegers(CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape)
      .SetIntegers(CUDNN_ATTR_TENSOR_STRIDES, layout.strides)
      .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, ++last_id_)
      .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{layout.alignment});
}

Value OperationGraph::Operand(Slot slot, const Tensor& tensor) {
  Descriptor value = StartTensor(tensor, CudnnTypeOf(tensor.type)).Finalize();
  sources_.push_back({last_id_, slot});
  return value;
}

Value OperationGraph::Scalar(float value) {
  Descriptor scalar =
      StartTensor({.shape = {1, 1, 1, 1}, .strides = {1, 1, 1, 1}}, CUDNN_DATA_FLOAT);
  sources_.push_back({last_id_, std::nullopt, value});
  return scalar.Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, true).Finalize();
}

Value OperationGraph::Virtual(const Tensor& layout, std::optional<cudnnDataType_t> type) {
  return StartTensor({.shape = layout.shape, .strides = layout.strides}, type.value_or(arithmetic_))
      .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, true)
      .Finalize();
}

Descriptor OperationGraph::StartPointwise(cudnnPointwiseMode_t mode) const {
  return Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
      .Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
           mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : arithmetic_);
}

Value OperationGraph::AddPointwise(Descriptor function, std::initializer_list<Value> inputs,
                                   Value out) {
  constexpr std::array kPorts = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                 CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                 CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.Finalize());
  size_t port = 0;
  for (const Value& input : inputs) operation.Link(kPorts[port++], input);
  operations_.push_back(operation.Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out).Finalize());
  return out;
}

Value OperationGraph::Pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Value> inputs,
                                Value out) {
  return AddPointwise(StartPointwise(mode), inputs, std::move(out));
}

Value OperationGraph::IndexAlong(int64_t axis, const Value& like, Value out) {
  return AddPointwise(StartPointwise(CUDNN_POINTWISE_GEN_INDEX)
                          .Set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis),
                      {like}, std::move(out));
}

Value OperationGraph::Reduce(cudnnReduceTensorOp_t reduction, const Value& input, Value out) {
  Descriptor function(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  function.Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, reduction)
      .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, arithmetic_);
  operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                            .Link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, function.Finalize())
                            .Link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input)
                            .Link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out)
                            .Finalize());
  return out;
}

Value OperationGraph::Matmul(const Value& a, const Value& b, Value out) {
  Descriptor function(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  function.Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, arithmetic_);
  operations_.push_back(Descriptor(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                            .Link(CUDNN_ATTR_OPERATION_MATMUL_DESC, function.Finalize())
                            .Link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a)
                            .Link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b)
                            .Link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out)
                            .Finalize());
  return out;
}

Value OperationGraph::Convolve(const Value& input, const Value& filter, const Window& window,
                               Value out) {
  Descriptor function(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  function.Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, arithmetic_)
      .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64,
           static_cast<int64_t>(window.stride.size()))
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.padding)
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.padding)
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_DILATIONS, window.dilation)
      .SetIntegers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.stride);
  Descriptor operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
  operation.Link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, input)
      .Link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, filter)
      .Link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, out)
      .Link(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, function.Finalize());
  const auto set_factor = [&](Descriptor::Name name, float value) {
    if (arithmetic_ == CUDNN_DATA_DOUBLE) {
      operation.Set(name, CUDNN_TYPE_DOUBLE, double{value});
    } else {
      operation.Set(name, CUDNN_TYPE_FLOAT, value);
    }
  };
  set_factor(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1);
  set_factor(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0);
  operations_.push_back(operation.Finalize());
  return out;
}

Descriptor OperationGraph::Finish(cudnnHandle_t handle) const {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .Link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .Finalize();
}

}  // namespace shunter::cuda
