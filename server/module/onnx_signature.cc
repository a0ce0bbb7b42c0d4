#include "server/module/onnx_signature.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

using Parameters = google::protobuf::RepeatedPtrField<shunter::v1::Parameter>;
using shunter::v1::Parameter;

absl::Status VerifyParameter(const Parameter& parameter) {
  const std::string& name = parameter.name();
  if (name.empty() || name.size() > kMaxTextLength ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    return Invalid("a name takes 1 to ", kMaxTextLength, " bytes, and no control characters");
  }
  if (parameter.type() == shunter::v1::DATA_TYPE_UNSPECIFIED) return Invalid("type is missing");
  if (parameter.shape_size() > kMaxOnnxRank) {
    return Invalid("rank is ", parameter.shape_size(), "; the limit is ", kMaxOnnxRank);
  }
  if (parameter.alignment() != 0) return Invalid("an ONNX model cannot ask for an alignment");
  for (const std::string& axis : parameter.shape()) {
    if (axis.empty() || axis.size() > kMaxPublicNameLength ||
        !std::ranges::all_of(axis, absl::ascii_isprint)) {
      return Invalid("axis ", Quote(axis), " must be 1 to ", kMaxPublicNameLength,
                     " printable ASCII characters");
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyParameters(const char* noun, const Parameters& parameters) {
  if (parameters.size() > kMaxParameters) {
    return Invalid("the ", noun, " count is ", parameters.size(), "; the limit is ",
                   kMaxParameters);
  }
  std::set<std::string_view> names;
  for (const Parameter& parameter : parameters) {
    RETURN_IF_ERROR(WithContext(names.insert(parameter.name()).second
                                    ? VerifyParameter(parameter)
                                    : Invalid("the name is used twice"),
                                absl::StrCat(noun, " ", Quote(parameter.name()))));
  }
  return absl::OkStatus();
}

// What a named axis is in this call, unless no input has it or the inputs disagree.
std::optional<int64_t> FindExtent(const std::string& axis, const Parameters& declared,
                                  std::span<const TensorLayout> inputs) {
  std::optional<int64_t> extent;
  for (int input = 0; input < declared.size() && axis != "?"; ++input) {
    if (!HasRank(declared[input])) continue;
    for (int place = 0; place < declared[input].shape_size(); ++place) {
      if (declared[input].shape(place) != axis) continue;
      const int64_t given = inputs[input].shape[place];
      if (extent.value_or(given) != given) return std::nullopt;
      extent = given;
    }
  }
  return extent;
}

void Foresee(const Parameter& output, const Parameters& declared,
             std::span<const TensorLayout> inputs, TensorLayout& layout) {
  layout.open = true;
  if (layout.type == DataType::kString || !HasRank(output)) return;
  Shape shape;
  for (const std::string& axis : output.shape()) {
    std::optional<int64_t> extent = FixedExtent(axis);
    if (!extent) extent = FindExtent(axis, declared, inputs);
    if (!extent) return;
    shape.push_back(*extent);
  }
  const absl::StatusOr<uint64_t> size = DenseSize(layout.type, shape);
  if (!size.ok()) return;
  layout.shape = std::move(shape);
  layout.size = *size;
  layout.open = false;
}

TensorLayout Start(const Parameter& parameter) {
  return {.name = parameter.name(),
          .type = static_cast<DataType>(parameter.type()),
          .alignment = AlignmentOf(parameter)};
}

}  // namespace

bool HasRank(const Parameter& parameter) {
  return parameter.shape_size() != 1 || parameter.shape(0) != kAnyRank;
}

std::optional<int64_t> FixedExtent(std::string_view axis) {
  int64_t extent = 0;
  const auto [end, error] = std::from_chars(axis.begin(), axis.end(), extent);
  if (error != std::errc() || end != axis.end() || extent < 0) return std::nullopt;
  return extent;
}

absl::Status VerifyOnnxEntryPoint(const v1::Manifest& manifest, const v1::EntryPoint& entry_point) {
  if (!entry_point.programs().empty() || !entry_point.dimensions().empty()) {
    return Invalid("with `onnx` it can have no programs or dimensions");
  }
  if (entry_point.outputs().empty()) return Invalid("there is no output; at least one is needed");
  RETURN_IF_ERROR(VerifyParameters("input", entry_point.inputs()));
  RETURN_IF_ERROR(VerifyParameters("output", entry_point.outputs()));
  std::set<std::string_view> weights;
  for (const v1::Weight& weight : manifest.weights()) weights.insert(weight.name());
  const auto check = [&](const std::string& name) {
    return weights.contains(name) ? absl::OkStatus() : Invalid("no weight is named ", Quote(name));
  };
  for (const auto& file : entry_point.onnx().external_data()) RETURN_IF_ERROR(check(file.weight()));
  return check(entry_point.onnx().weight());
}

bool Accepts(const Parameter& input, const GivenTensor& given) {
  if (given.type != static_cast<DataType>(input.type())) return false;
  if (!HasRank(input)) return given.shape.size() <= kMaxOnnxRank;
  return std::ranges::equal(input.shape(), given.shape, [](const auto& axis, int64_t extent) {
    return FixedExtent(axis).value_or(extent) == extent;
  });
}

absl::Status LayOutOnnx(const v1::EntryPoint& entry_point, std::span<const GivenTensor> inputs,
                        CallLayout& layout) {
  for (int i = 0; i < entry_point.inputs_size(); ++i) {
    const GivenTensor& given = inputs[layout.given[i]];
    TensorLayout& input = layout.inputs.emplace_back(Start(entry_point.inputs(i)));
    input.shape.assign(given.shape.begin(), given.shape.end());
    const absl::StatusOr<uint64_t> size = DenseSize(input.type, input.shape);
    if (!size.ok()) return WithContext(size.status(), "input " + Quote(input.name));
    input.size = *size;
  }
  for (const Parameter& output : entry_point.outputs()) {
    Foresee(output, entry_point.inputs(), layout.inputs,
            layout.outputs.emplace_back(Start(output)));
  }
  return absl::OkStatus();
}

}  // namespace shunter::module
