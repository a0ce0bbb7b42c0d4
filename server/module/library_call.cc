#include "server/module/library_call.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"
#include "server/module/operands.h"

namespace shunter::module {
namespace {

using Settings = google::protobuf::RepeatedField<int64_t>;

std::string Format(const Shape& shape) { return "[" + absl::StrJoin(shape, ",") + "]"; }

absl::Status CheckSetting(const char* what, int64_t value, int64_t least) {
  if (value >= least && value <= kMaxConvolutionSetting) return absl::OkStatus();
  return Invalid(what, " is ", value, ", expected ", least, " to ", kMaxConvolutionSetting);
}

absl::Status CheckSettings(const char* what, const Settings& values, int axes, int64_t least) {
  if (!values.empty() && values.size() != axes) {
    return Invalid(what, " has ", values.size(), " values for ", axes, " spatial axes");
  }
  for (const int64_t value : values) RETURN_IF_ERROR(CheckSetting(what, value, least));
  return absl::OkStatus();
}

absl::Status CheckFinite(const char* what, double value) {
  return std::isfinite(value) ? absl::OkStatus()
                              : Invalid(what, " is ", value, ", expected a finite number");
}

absl::Status ExpectShape(const Views& views, const std::string& role, const Shape& expected) {
  const auto view = views.find(role);
  if (view == views.end() || view->second.shape == expected) return absl::OkStatus();
  return Invalid(role, " has shape ", Format(view->second.shape), ", expected ", Format(expected));
}

// The stride of an axis with one element or none is never used, so it is whatever a rule needs.
bool MakeStrideOne(hal::View& view, size_t axis) {
  if (view.shape[axis] <= 1) view.strides[axis] = 1;
  return view.strides[axis] == 1;
}

absl::Status ExpectDenseRows(Views& views, std::initializer_list<const char*> roles) {
  for (const char* role : roles) {
    const auto found = views.find(role);
    if (found == views.end()) continue;
    hal::View& view = found->second;
    if (!MakeStrideOne(view, view.shape.size() - 1)) {
      return Invalid(role, " has strides ", Format(view.strides), "; the last must be 1");
    }
  }
  return absl::OkStatus();
}

absl::Status ExpectNotEmpty(const Views& views) {
  for (const auto& [role, view] : views) {
    if (view.range.size != 0) continue;
    return Invalid(role, " has the empty shape ", Format(view.shape), ", but out is not empty");
  }
  return absl::OkStatus();
}

// For views of one shape.
bool SameStrides(const hal::View& a, const hal::View& b) {
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

// Whether each axis, taken in order of stride, steps over all that the finer ones cover.
bool ElementsAreDistinct(const hal::View& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(view.strides[axis], view.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t covered = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride < covered) return false;
    covered += stride * (extent - 1);
  }
  return true;
}

// Whether two views of one type keep to different parts of every `period` elements, as the column
// blocks of a matrix do within a row.
bool Interleave(const hal::View& a, const hal::View& b, int64_t period) {
  const auto width = [&](const hal::View& view) {
    int64_t elements = 1;
    for (size_t axis = 0; axis < view.shape.size(); ++axis) {
      elements += view.strides[axis] % period * (view.shape[axis] - 1);
    }
    return elements;
  };
  const auto phase = [&](const hal::View& view) {
    return static_cast<int64_t>(view.range.offset / SizeOf(view.type)) % period;
  };
  const int64_t distance = (phase(b) - phase(a) + period) % period;
  return width(a) <= distance && distance + width(b) <= period;
}

absl::Status CheckOverlaps(const Views& views, bool addend_may_be_out) {
  const hal::View& out = views.at("out");
  if (!ElementsAreDistinct(out)) {
    return Invalid("out overlaps itself: it has shape ", Format(out.shape), " and strides ",
                   Format(out.strides));
  }
  for (const auto& [role, view] : views) {
    if (role == "out" || !Overlap(view.range, out.range)) continue;
    if (role == "addend" && addend_may_be_out && view.range.offset == out.range.offset &&
        SameStrides(view, out)) {
      continue;
    }
    bool apart = false;
    for (const int64_t period : out.strides) apart |= period > 1 && Interleave(out, view, period);
    if (!apart) return Invalid("out overlaps ", role);
  }
  return absl::OkStatus();
}

std::optional<hal::View> Optional(const Views& views, const char* role) {
  const auto found = views.find(role);
  return found == views.end() ? std::nullopt : std::optional(found->second);
}

hal::Activation ToHal(v1::Activation activation) {
  switch (activation) {
    case v1::RELU:
      return hal::Activation::kRelu;
    case v1::GELU:
      return hal::Activation::kGelu;
    case v1::GELU_TANH:
      return hal::Activation::kGeluTanh;
    default:
      return hal::Activation::kIdentity;
  }
}

absl::StatusOr<hal::Gemm> PlanGemm(const v1::Gemm& gemm, Views& views) {
  const Shape out = views.at("out").shape;
  const size_t rows = out.size() - 2;
  const size_t columns = out.size() - 1;
  Shape a = out;
  Shape b = out;
  a[columns] = b[rows] = views.at("a").shape[columns];
  RETURN_IF_ERROR(ExpectShape(views, "a", a));
  RETURN_IF_ERROR(ExpectShape(views, "b", b));
  RETURN_IF_ERROR(ExpectShape(views, "bias", {out[columns]}));
  RETURN_IF_ERROR(ExpectShape(views, "addend", out));
  RETURN_IF_ERROR(ExpectDenseRows(views, {"out", "bias", "addend"}));
  for (const char* role : {"a", "b"}) {
    hal::View& view = views.at(role);
    if (view.strides[rows] != 1 && !MakeStrideOne(view, columns) && !MakeStrideOne(view, rows)) {
      return Invalid(role, " has strides ", Format(view.strides),
                     "; one of the last two must be 1");
    }
  }
  RETURN_IF_ERROR(CheckOverlaps(views, /*addend_may_be_out=*/true));
  for (auto& [role, view] : views) {
    if (view.shape.size() != 2) continue;
    view.shape.insert(view.shape.begin(), 1);
    view.strides.insert(view.strides.begin(), 0);
  }
  return hal::Gemm{.a = views.at("a"),
                   .b = views.at("b"),
                   .out = views.at("out"),
                   .bias = Optional(views, "bias"),
                   .addend = Optional(views, "addend"),
                   .alpha = gemm.has_alpha() ? gemm.alpha() : 1,
                   .activation = ToHal(gemm.activation())};
}

absl::StatusOr<hal::Convolution> PlanConvolution(const v1::Convolution& convolution, Views& views) {
  RETURN_IF_ERROR(ExpectNotEmpty(views));
  RETURN_IF_ERROR(ExpectDenseRows(views, {"bias"}));
  const size_t axes = views.at("out").shape.size() - 2;
  const auto filled = [&](const Settings& values, int64_t fallback) {
    return values.empty() ? Shape(axes, fallback) : Shape(values.begin(), values.end());
  };
  hal::Convolution call = {.input = views.at("input"),
                           .filter = views.at("filter"),
                           .out = views.at("out"),
                           .bias = Optional(views, "bias"),
                           .addend = Optional(views, "addend"),
                           .stride = filled(convolution.stride(), 1),
                           .padding = filled(convolution.padding(), 0),
                           .dilation = filled(convolution.dilation(), 1),
                           .groups = std::max<int64_t>(convolution.groups(), 1),
                           .activation = ToHal(convolution.activation())};
  const Shape& input = call.input.shape;
  Shape filter = call.filter.shape;
  if (input[1] % call.groups != 0 || filter[0] % call.groups != 0) {
    return Invalid(call.groups, " groups do not divide ", input[1], " input and ", filter[0],
                   " output channels");
  }
  filter[1] = input[1] / call.groups;
  RETURN_IF_ERROR(ExpectShape(views, "filter", filter));
  Shape out = {input[0], filter[0]};
  for (size_t i = 0; i < axes; ++i) {
    const int64_t last = input[i + 2] + 2 * call.padding[i] - 1;
    if (filter[i + 2] - 1 > last / call.dilation[i]) {
      return Invalid("filter ", Format(filter), " at dilation ", Format(call.dilation),
                     " is larger than input ", Format(input), " with padding ",
                     Format(call.padding));
    }
    out.push_back((last - (filter[i + 2] - 1) * call.dilation[i]) / call.stride[i] + 1);
  }
  RETURN_IF_ERROR(ExpectShape(views, "out", out));
  RETURN_IF_ERROR(ExpectShape(views, "bias", {filter[0]}));
  RETURN_IF_ERROR(ExpectShape(views, "addend", out));
  if (call.addend) {
    if (!SameStrides(*call.addend, call.out)) {
      return Invalid("addend has strides ", Format(call.addend->strides),
                     ", expected those of out, ", Format(call.out.strides));
    }
    call.addend->strides = call.out.strides;
  }
  RETURN_IF_ERROR(CheckOverlaps(views, /*addend_may_be_out=*/false));
  return call;
}

absl::StatusOr<hal::Attention> PlanAttention(const v1::Attention& attention, Views& views) {
  RETURN_IF_ERROR(ExpectNotEmpty(views));
  const Shape query = views.at("query").shape;
  const int64_t key_heads = views.at("key").shape[1];
  const int64_t keys = views.at("key").shape[2];
  const int64_t value_depth = views.at("value").shape[3];
  if (query[1] % key_heads != 0) {
    return Invalid("key has ", key_heads, " heads, which does not divide the query's ", query[1]);
  }
  RETURN_IF_ERROR(ExpectShape(views, "key", {query[0], key_heads, keys, query[3]}));
  RETURN_IF_ERROR(ExpectShape(views, "value", {query[0], key_heads, keys, value_depth}));
  RETURN_IF_ERROR(ExpectShape(views, "out", {query[0], query[1], query[2], value_depth}));
  if (const auto bias = views.find("bias"); bias != views.end()) {
    Shape expected = {query[0], query[1], query[2], keys};
    for (size_t axis = 0; axis < 3; ++axis) {
      if (bias->second.shape[axis] == 1) expected[axis] = 1;
    }
    RETURN_IF_ERROR(ExpectShape(views, "bias", expected));
  }
  RETURN_IF_ERROR(ExpectDenseRows(views, {"query", "key", "value", "out", "bias"}));
  RETURN_IF_ERROR(CheckOverlaps(views, /*addend_may_be_out=*/false));
  return hal::Attention{.query = views.at("query"),
                        .key = views.at("key"),
                        .value = views.at("value"),
                        .out = views.at("out"),
                        .bias = Optional(views, "bias"),
                        .scale = attention.has_scale()
                                     ? attention.scale()
                                     : 1 / std::sqrt(static_cast<double>(query[3])),
                        .causal = attention.causal()};
}

}  // namespace

absl::Status VerifyLibraryCall(const v1::Command& command) {
  const std::vector<Operand> operands = OperandsOf(command);
  const v1::View& out = *std::ranges::find_if(operands, &Operand::written)->view;
  const auto type = static_cast<DataType>(out.type());
  if (type != DataType::kF16 && type != DataType::kBf16 && type != DataType::kF32 &&
      type != DataType::kF64) {
    return Invalid("out has type ", NameOf(type), ", expected f16, bf16, f32 or f64");
  }
  const int rank = out.shape_size();
  const int least = command.has_gemm() ? 2 : 4;
  const int most = command.has_attention() ? least : least + 1;
  if (rank < least || rank > most) {
    return Invalid("out has rank ", rank, ", expected ", least,
                   least == most ? "" : absl::StrCat(" or ", most));
  }
  for (const Operand& operand : operands) {
    if (operand.view->type() != out.type()) {
      return Invalid(operand.role, " has type ",
                     NameOf(static_cast<DataType>(operand.view->type())),
                     ", expected that of out, ", NameOf(type));
    }
    const int expected = operand.role == "bias" && !command.has_attention() ? 1 : rank;
    if (operand.view->shape_size() != expected) {
      return Invalid(operand.role, " has rank ", operand.view->shape_size(), ", expected ",
                     expected);
    }
  }
  if (command.has_gemm()) return CheckFinite("alpha", command.gemm().alpha());
  if (command.has_attention()) return CheckFinite("scale", command.attention().scale());
  const v1::Convolution& convolution = command.convolution();
  RETURN_IF_ERROR(CheckSettings("stride", convolution.stride(), rank - 2, 1));
  RETURN_IF_ERROR(CheckSettings("padding", convolution.padding(), rank - 2, 0));
  RETURN_IF_ERROR(CheckSettings("dilation", convolution.dilation(), rank - 2, 1));
  return CheckSetting("groups", convolution.groups(), 0);
}

absl::StatusOr<decltype(hal::Command::operation)> PlanLibraryCall(const v1::Command& command,
                                                                  Views views) {
  if (command.has_gemm()) return PlanGemm(command.gemm(), views);
  if (command.has_convolution()) return PlanConvolution(command.convolution(), views);
  return PlanAttention(command.attention(), views);
}

bool Overlap(const hal::Range& a, const hal::Range& b) {
  return a.space == b.space && a.index == b.index &&
         std::max(a.offset, b.offset) < std::min(a.offset + a.size, b.offset + b.size);
}

}  // namespace shunter::module
