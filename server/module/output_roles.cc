#include "server/module/output_roles.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/data_type.h"
#include "base/status.h"
#include "server/module/invalid.h"

namespace shunter::module {
namespace {

bool IsPlainNumber(const std::string& text) {
  return std::ranges::all_of(text, absl::ascii_isdigit) && (text == "0" || !text.starts_with('0'));
}

absl::Status CheckRole(const v1::EntryPoint& entry_point, const shunter::v1::Parameter& output) {
  if (output.state() && !std::ranges::all_of(output.shape(), IsPlainNumber)) {
    return Invalid("each axis of a state must be a plain number");
  }
  if (output.length().empty()) return absl::OkStatus();
  if (output.state() || output.shape().empty()) {
    return Invalid("a state or a scalar cannot have a length");
  }
  const auto count =
      std::ranges::find(entry_point.outputs(), output.length(), &shunter::v1::Parameter::name);
  if (count == entry_point.outputs().end()) {
    return Invalid("length: no output is named ", Quote(output.length()));
  }
  const auto type = static_cast<DataType>(count->type());
  if (type > DataType::kBool && type <= DataType::kU64 && count->shape().empty() &&
      !count->state()) {
    return absl::OkStatus();
  }
  return Invalid("length: ", Quote(output.length()), " must be an integer scalar, and no state");
}

}  // namespace

absl::Status CheckNoRoles(
    const google::protobuf::RepeatedPtrField<shunter::v1::Parameter>& parameters) {
  for (const shunter::v1::Parameter& parameter : parameters) {
    if (!parameter.state() && parameter.length().empty()) continue;
    return Invalid(Quote(parameter.name()),
                   ": only an output of a program can be a state, or have a length");
  }
  return absl::OkStatus();
}

absl::Status CheckOutputRoles(const v1::EntryPoint& entry_point) {
  RETURN_IF_ERROR(CheckNoRoles(entry_point.inputs()));
  if (entry_point.has_onnx()) return CheckNoRoles(entry_point.outputs());
  for (const shunter::v1::Parameter& output : entry_point.outputs()) {
    RETURN_IF_ERROR(WithContext(CheckRole(entry_point, output), "output " + Quote(output.name())));
  }
  return absl::OkStatus();
}

absl::Status CheckStatesAgree(const v1::EntryPoint& entry_point, States& states) {
  for (const shunter::v1::Parameter& output : entry_point.outputs()) {
    if (!output.state()) continue;
    const shunter::v1::Parameter& first = *states.emplace(output.name(), &output).first->second;
    if (first.type() == output.type() && std::ranges::equal(first.shape(), output.shape()))
      continue;
    return Invalid("state ", Quote(output.name()),
                   " has another type or shape in an earlier entry point");
  }
  return absl::OkStatus();
}

}  // namespace shunter::module
