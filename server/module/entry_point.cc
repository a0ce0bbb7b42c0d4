#include "server/module/entry_point.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/onnx_signature.h"

namespace shunter::module {
namespace {

using shunter::v1::Parameter;

constexpr uint32_t kNone = UINT32_MAX;

DataType TypeOf(const Parameter& parameter) { return static_cast<DataType>(parameter.type()); }

std::string FormatDeclaredType(const Parameter& parameter) {
  return absl::StrCat(NameOf(TypeOf(parameter)), "[", absl::StrJoin(parameter.shape(), ","), "]");
}

std::string ListInputs(const v1::EntryPoint& manifest) {
  if (manifest.inputs().empty()) return "none";
  return absl::StrJoin(manifest.inputs(), ", ",
                       [](std::string* out, const Parameter& input) { *out += input.name(); });
}

}  // namespace

uint32_t AlignmentOf(const Parameter& parameter) {
  return parameter.alignment() == 0 ? 16 : parameter.alignment();
}

absl::StatusOr<uint64_t> DenseSize(DataType type, std::span<const int64_t> shape) {
  // The other axes of an empty tensor obey the limit too, so that strides cannot overflow.
  int64_t size = std::max(SizeOf(type), 1U);
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) return Invalid(FormatTensorType(type, shape), " has a negative extent");
    empty |= extent == 0;
    if (__builtin_mul_overflow(size, std::max<int64_t>(extent, 1), &size) || size > kMaxBytes) {
      return Invalid(FormatTensorType(type, shape), " overflows the size limit of ",
                     FormatBytes(kMaxBytes));
    }
  }
  return empty || type == DataType::kString ? 0 : size;
}

absl::StatusOr<EntryPoint> EntryPoint::Create(std::string_view module_name,
                                              const v1::EntryPoint& manifest) {
  EntryPoint result;
  result.manifest_ = &manifest;
  result.label_ = std::string(module_name) + "/" + manifest.name();
  for (const auto& dimension : manifest.dimensions()) {
    result.dimension_names_.push_back(dimension.name());
  }
  const auto parse = [&](const auto& parameters, std::vector<Tensor>& tensors) -> absl::Status {
    for (const Parameter& parameter : parameters) {
      tensors.push_back({&parameter});
      if (manifest.has_onnx()) continue;
      for (const std::string& text : parameter.shape()) {
        ASSIGN_OR_RETURN(Expression axis, Expression::Parse(text, result.dimension_names_));
        tensors.back().shape.push_back(std::move(axis));
      }
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(parse(manifest.inputs(), result.inputs_));
  RETURN_IF_ERROR(parse(manifest.outputs(), result.outputs_));

  result.sources_.assign(manifest.dimensions_size(), {kNone});
  for (uint32_t input = 0; input < result.inputs_.size(); ++input) {
    const std::vector<Expression>& shape = result.inputs_[input].shape;
    for (uint32_t axis = 0; axis < shape.size(); ++axis) {
      const std::optional<uint32_t> dimension = shape[axis].AsDimension();
      if (dimension && result.sources_[*dimension].input == kNone) {
        result.sources_[*dimension] = {input, axis};
      }
    }
  }
  for (size_t i = 0; i < result.sources_.size(); ++i) {
    if (result.sources_[i].input != kNone) continue;
    return Invalid("dimension ", Quote(result.dimension_names_[i]),
                   " does not stand alone as an axis of any input, so no call could set it");
  }
  return result;
}

absl::StatusOr<CallLayout> EntryPoint::Resolve(std::span<const GivenTensor> inputs) const {
  CallLayout layout;
  RETURN_IF_ERROR(MatchInputs(inputs, layout.given));
  if (onnx()) {
    RETURN_IF_ERROR(ResolveOnnx(inputs, layout));
    return layout;
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const GivenTensor& given = inputs[layout.given[i]];
    if (given.type != TypeOf(*inputs_[i].manifest) ||
        given.shape.size() != inputs_[i].shape.size()) {
      return Mismatch(i, given, "");
    }
    if (std::ranges::any_of(given.shape, [](int64_t extent) { return extent < 0; })) {
      return Mismatch(i, given, "; a dimension cannot be negative");
    }
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    const GivenTensor& given = inputs[layout.given[sources_[i].input]];
    const int64_t value = given.shape[sources_[i].axis];
    const auto& dimension = manifest_->dimensions(static_cast<int>(i));
    if (value < dimension.min() || value > dimension.max()) {
      return Mismatch(sources_[i].input, given,
                      absl::StrCat(" with ", dimension.name(), " from ", dimension.min(), " to ",
                                   dimension.max()));
    }
    layout.dimensions.push_back(value);
  }
  RETURN_IF_ERROR(LayOut("input", inputs_, layout.dimensions, layout.inputs));
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const GivenTensor& given = inputs[layout.given[i]];
    const TensorLayout& expected = layout.inputs[i];
    if (std::ranges::equal(given.shape, expected.shape)) continue;
    // Constant axes speak for themselves; an axis that another input has set does not.
    for (size_t axis = 0; axis < expected.shape.size(); ++axis) {
      const std::string& declared = inputs_[i].manifest->shape(static_cast<int>(axis));
      if (given.shape[axis] != expected.shape[axis] &&
          declared != absl::StrCat(expected.shape[axis])) {
        return Mismatch(
            i, given,
            absl::StrCat(", where this call makes ", declared, " ", expected.shape[axis]));
      }
    }
    return Mismatch(i, given, "");
  }
  RETURN_IF_ERROR(LayOut("output", outputs_, layout.dimensions, layout.outputs));
  return layout;
}

absl::Status EntryPoint::ResolveOnnx(std::span<const GivenTensor> inputs,
                                     CallLayout& layout) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const GivenTensor& given = inputs[layout.given[i]];
    if (!Accepts(*inputs_[i].manifest, given)) return Mismatch(i, given, "");
  }
  return WithContext(LayOutOnnx(*manifest_, inputs, layout), label_);
}

std::optional<uint32_t> EntryPoint::FindRowDimension() const {
  const auto first = [](const Tensor& tensor) {
    return tensor.shape.empty() ? std::nullopt : tensor.shape.front().AsDimension();
  };
  const std::optional<uint32_t> dimension = first(outputs_.front());
  const auto agrees = [&](const Tensor& tensor) { return first(tensor) == dimension; };
  const bool shared = std::ranges::all_of(inputs_, agrees) && std::ranges::all_of(outputs_, agrees);
  return shared ? dimension : std::nullopt;
}

absl::StatusOr<CallLayout> EntryPoint::LayoutAt(std::span<const int64_t> dimensions) const {
  CallLayout layout;
  layout.dimensions.assign(dimensions.begin(), dimensions.end());
  layout.given.resize(inputs_.size());
  std::iota(layout.given.begin(), layout.given.end(), 0);
  RETURN_IF_ERROR(LayOut("input", inputs_, layout.dimensions, layout.inputs));
  RETURN_IF_ERROR(LayOut("output", outputs_, layout.dimensions, layout.outputs));
  return layout;
}

std::string EntryPoint::LabelAt(std::span<const int64_t> dimensions) const {
  std::string label = label_;
  for (size_t i = 0; i < dimensions.size(); ++i) {
    absl::StrAppend(&label, i == 0 ? " at " : ", ", dimension_names_[i], "=", dimensions[i]);
  }
  return label;
}

absl::Status EntryPoint::MatchInputs(std::span<const GivenTensor> inputs,
                                     std::vector<uint32_t>& given) const {
  given.assign(inputs_.size(), kNone);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto named = [&](const Tensor& input) {
      return input.manifest->name() == inputs[i].name;
    };
    // Most callers keep the manifest's order.
    const size_t place = i < inputs_.size() && named(inputs_[i])
                             ? i
                             : std::ranges::find_if(inputs_, named) - inputs_.begin();
    if (place == inputs_.size()) {
      return Invalid(label_, ": there is no input ", Quote(inputs[i].name), "; it takes ",
                     ListInputs(*manifest_));
    }
    if (std::exchange(given[place], i) != kNone) {
      return Invalid(label_, ": input ", Quote(inputs[i].name), " is given twice");
    }
  }
  if (inputs.size() == inputs_.size()) return absl::OkStatus();
  const Parameter& missing = *inputs_[std::ranges::find(given, kNone) - given.begin()].manifest;
  return Invalid(label_, ": input ", Quote(missing.name()), " is missing, expected ",
                 FormatDeclaredType(missing));
}

absl::Status EntryPoint::LayOut(const char* kind, const std::vector<Tensor>& tensors,
                                const Shape& dimensions, std::vector<TensorLayout>& layouts) const {
  const auto evaluate = [&](const Tensor& tensor, TensorLayout& layout) -> absl::Status {
    layout.name = tensor.manifest->name();
    layout.type = TypeOf(*tensor.manifest);
    layout.alignment = AlignmentOf(*tensor.manifest);
    for (const Expression& axis : tensor.shape) {
      ASSIGN_OR_RETURN(layout.shape.emplace_back(), axis.Evaluate(dimensions));
    }
    ASSIGN_OR_RETURN(layout.size, DenseSize(layout.type, layout.shape));
    return absl::OkStatus();
  };
  layouts.resize(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const absl::Status status = evaluate(tensors[i], layouts[i]); !status.ok()) {
      return WithContext(
          status, absl::StrCat(LabelAt(dimensions), ": ", kind, " ", Quote(layouts[i].name)));
    }
  }
  return absl::OkStatus();
}

absl::Status EntryPoint::Mismatch(size_t input, const GivenTensor& given,
                                  const std::string& detail) const {
  const size_t limit = onnx() ? kMaxOnnxRank : kMaxRank;
  const std::string type = given.shape.size() > limit ? absl::StrCat("of rank ", given.shape.size(),
                                                                     " (the limit is ", limit, ")")
                                                      : FormatTensorType(given.type, given.shape);
  return Invalid(label_, ": input ", Quote(given.name), " is ", type, ", expected ",
                 FormatDeclaredType(*inputs_[input].manifest), detail);
}

}  // namespace shunter::module
