#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "server/module/expression.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// A tensor as a caller describes it. Nothing about it has been checked.
struct GivenTensor {
  std::string_view name;
  DataType type = DataType::kUnspecified;
  std::span<const int64_t> shape;
};

struct TensorLayout {
  // Points into the Module.
  std::string_view name;
  DataType type = DataType::kUnspecified;
  Shape shape;
  // At most 2^48. Zero for strings.
  uint64_t size = 0;
  uint32_t alignment = 1;
  // An ONNX model's output whose size only a run can tell. It has no shape here. The shapes of its
  // other outputs are what the model declares, which can be wrong.
  bool open = false;
};

// An entry point's signature at one call's dimensions. All but `given` are in the manifest's order.
struct CallLayout {
  Shape dimensions;
  std::vector<TensorLayout> inputs;
  std::vector<TensorLayout> outputs;
  // inputs[i] is the caller's given[i]th tensor.
  std::vector<uint32_t> given;
};

// The parameter's alignment in bytes, with the default filled in.
uint32_t AlignmentOf(const shunter::v1::Parameter& parameter);

// The bytes in a dense tensor. Fails if an extent is negative or the tensor is over the limit.
absl::StatusOr<uint64_t> DenseSize(DataType type, std::span<const int64_t> shape);

// A verified entry point, owned by its Module. Immutable.
class EntryPoint {
 public:
  // `manifest` must outlive the result.
  static absl::StatusOr<EntryPoint> Create(std::string_view module_name,
                                           const v1::EntryPoint& manifest);

  const v1::EntryPoint& manifest() const { return *manifest_; }

  // "module/entry point".
  const std::string& label() const { return label_; }

  const std::vector<std::string>& dimension_names() const { return dimension_names_; }

  bool onnx() const { return manifest_->has_onnx(); }

  // The dimension that is the first axis of every input and output, if there is one.
  std::optional<uint32_t> FindRowDimension() const;

  // Checks a call's inputs, in any order, against the signature and works out its outputs. Errors
  // start with label(). It runs on every call, so it parses nothing.
  absl::StatusOr<CallLayout> Resolve(std::span<const GivenTensor> inputs) const;

  // The layout of a call that sets these dimensions, one for each, with its inputs in order. Not
  // for an ONNX model.
  absl::StatusOr<CallLayout> LayoutAt(std::span<const int64_t> dimensions) const;

  // label(), then the dimensions if there are any: "bert/forward at batch=2, tokens=128".
  std::string LabelAt(std::span<const int64_t> dimensions) const;

 private:
  struct Tensor {
    const shunter::v1::Parameter* manifest = nullptr;
    std::vector<Expression> shape;
  };

  // The input axis that sets a dimension.
  struct Source {
    uint32_t input = 0;
    uint32_t axis = 0;
  };

  EntryPoint() = default;

  absl::Status MatchInputs(std::span<const GivenTensor> inputs, std::vector<uint32_t>& given) const;
  absl::Status ResolveOnnx(std::span<const GivenTensor> inputs, CallLayout& layout) const;
  absl::Status LayOut(const char* kind, const std::vector<Tensor>& tensors, const Shape& dimensions,
                      std::vector<TensorLayout>& layouts) const;
  absl::Status Mismatch(size_t input, const GivenTensor& given, const std::string& detail) const;

  const v1::EntryPoint* manifest_ = nullptr;
  std::string label_;
  std::vector<std::string> dimension_names_;
  std::vector<Source> sources_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> outputs_;
};

}  // namespace shunter::module
