#include "server/api/kserve/rest_request.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/string_tensor.h"
#include "server/api/kserve/elements.h"
#include "server/api/kserve/json_tensor.h"
#include "server/api/kserve/limits.h"
#include "server/api/kserve/parameters.h"
#include "server/control/limits.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

// Others are dropped as they are read: no model takes them, and a body could hold millions.
constexpr auto kKnownParameters = std::to_array<std::string_view>(
    {"binary_data", "binary_data_output", "binary_data_size", "classification", "priority",
     "sequence_end", "sequence_id", "sequence_start", "shared_memory_byte_size",
     "shared_memory_offset", "shared_memory_region", "timeout"});

absl::Status ReadParameter(JsonReader& reader, inference::InferParameter& parameter) {
  if (reader.Peek() == JsonReader::Kind::kString) {
    return reader.ReadText(*parameter.mutable_string_param());
  }
  if (reader.Peek() != JsonReader::Kind::kLiteral) {
    return absl::InvalidArgumentError("it must be a string, a number, true or false");
  }
  ASSIGN_OR_RETURN(const std::string_view literal, reader.ReadLiteral());
  if (literal == "true" || literal == "false") {
    parameter.set_bool_param(literal == "true");
  } else if (const auto integer = ParseNumber<int64_t>(literal)) {
    parameter.set_int64_param(*integer);
  } else if (const auto large = ParseNumber<uint64_t>(literal)) {
    parameter.set_uint64_param(*large);
  } else if (const auto real = ParseNumber<double>(literal)) {
    parameter.set_double_param(*real);
  } else {
    return absl::InvalidArgumentError(Quote(literal) + " is out of range");
  }
  return absl::OkStatus();
}

absl::Status ReadParameters(JsonReader& reader, Parameters& parameters) {
  return reader.ReadObject([&](const std::string& name) {
    if (std::ranges::find(kKnownParameters, name) == kKnownParameters.end()) return reader.Skip();
    const absl::Status read = ReadParameter(reader, parameters[name]);
    return read.ok() ? read : WithContext(read, "the parameter " + Quote(name));
  });
}

absl::Status CheckRoom(int count, int limit, const char* what) {
  if (count < limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("there are more ", what, " than the limit of ", limit));
}

absl::Status ReadShape(JsonReader& reader, google::protobuf::RepeatedField<int64_t>& shape) {
  shape.Clear();
  return reader.ReadArray([&]() -> absl::Status {
    RETURN_IF_ERROR(CheckRoom(shape.size(), kMaxJsonRank, "dimensions"));
    ASSIGN_OR_RETURN(const int64_t size, reader.ReadSigned());
    shape.Add(size);
    return absl::OkStatus();
  });
}

}  // namespace

absl::Status RestRequest::Read(std::string_view json, std::string_view binary) {
  json_ = json;
  binary_ = binary;
  JsonReader reader(json);
  bool has_inputs = false;
  RETURN_IF_ERROR(reader.ReadDocument([&](const std::string& key) {
    if (key == "id") return WithContext(reader.ReadText(*message_.mutable_id()), "\"id\"");
    if (key == "parameters") return ReadParameters(reader, *message_.mutable_parameters());
    if (key == "outputs") return reader.ReadArray([&] { return ReadOutput(reader); });
    if (key != "inputs") return reader.Skip();
    has_inputs = true;
    return reader.ReadArray([&] { return ReadInput(reader); });
  }));
  if (!has_inputs) return absl::InvalidArgumentError("the request has no \"inputs\"");
  if (binary_.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the body has ", binary.size(),
                   " bytes after the JSON, but the inputs' binary_data_size add up to ",
                   binary.size() - binary_.size()));
}

absl::Status RestRequest::ReadInput(JsonReader& reader) {
  RETURN_IF_ERROR(CheckRoom(message_.inputs_size(), kMaxJsonTensors, "inputs"));
  Input& input = *message_.add_inputs();
  bool has_shape = false;
  std::optional<size_t> data;
  absl::Status read = reader.ReadObject([&](const std::string& key) {
    if (key == "name") return reader.ReadText(*input.mutable_name());
    if (key == "datatype") return reader.ReadText(*input.mutable_datatype());
    if (key == "parameters") return ReadParameters(reader, *input.mutable_parameters());
    if (key == "shape") {
      has_shape = true;
      return WithContext(ReadShape(reader, *input.mutable_shape()), "\"shape\"");
    }
    // Decoded afterwards, since the datatype may follow it.
    if (key == "data") data = reader.position();
    return reader.Skip();
  });
  if (read.ok()) {
    const char* missing = input.name().empty()       ? "name"
                          : input.datatype().empty() ? "datatype"
                          : !has_shape               ? "shape"
                                                     : nullptr;
    read = missing == nullptr
               ? FindBytes(input, data)
               : absl::InvalidArgumentError(absl::StrCat("it has no \"", missing, "\""));
  }
  if (read.ok()) return read;
  return WithContext(read,
                     "input " + (input.name().empty() ? std::to_string(message_.inputs_size() - 1)
                                                      : Quote(input.name())));
}

absl::Status RestRequest::FindBytes(const Input& input, std::optional<size_t> data) {
  const bool binary = FindParameter(input.parameters(), "binary_data_size") != nullptr;
  const bool shared = FindParameter(input.parameters(), "shared_memory_region") != nullptr;
  if (int{data.has_value()} + int{binary} + int{shared} != 1) {
    return absl::InvalidArgumentError(
        "it must have exactly one of \"data\", the parameter \"binary_data_size\" and the "
        "parameter "
        "\"shared_memory_region\"");
  }
  if (binary) {
    ASSIGN_OR_RETURN(const uint64_t size, ReadCount(input.parameters(), "binary_data_size"));
    if (size > binary_.size()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "its binary_data_size is ", size, ", but only ", binary_.size(),
          " bytes are left after the JSON, whose end Inference-Header-Content-Length gives"));
    }
    raw_.push_back(binary_.substr(0, size));
    binary_.remove_prefix(size);
  } else if (data) {
    ASSIGN_OR_RETURN(const DataType type, ParseDataType(input.datatype()));
    const Shape shape(input.shape().begin(), input.shape().end());
    JsonReader reader(json_, *data);
    ASSIGN_OR_RETURN(decoded_.emplace_front(),
                     ReadTensor(reader, type, shape, control::kMaxMessageBytes - decoded_bytes_));
    decoded_bytes_ += decoded_.front().size();
    raw_.emplace_back(decoded_.front());
  }
  return absl::OkStatus();
}

absl::Status RestRequest::ReadOutput(JsonReader& reader) {
  RETURN_IF_ERROR(CheckRoom(message_.outputs_size(), kMaxJsonTensors, "outputs"));
  auto& output = *message_.add_outputs();
  absl::Status read = reader.ReadObject([&](const std::string& key) {
    if (key == "name") return reader.ReadText(*output.mutable_name());
    if (key == "parameters") return ReadParameters(reader, *output.mutable_parameters());
    return reader.Skip();
  });
  if (read.ok() && output.name().empty()) read = absl::InvalidArgumentError("it has no \"name\"");
  return read.ok() ? read : WithContext(read, absl::StrCat("output ", message_.outputs_size() - 1));
}

absl::Status RestRequest::ReadBare(std::string_view body, const inference::ModelConfig& config) {
  if (config.input_size() != 1 || std::ranges::count(config.input(0).dims(), -1) > 1) {
    return absl::InvalidArgumentError(
        "Inference-Header-Content-Length is 0, which needs a model with one input that has at "
        "most one variable dimension");
  }
  const inference::ModelInput& wanted = config.input(0);
  const DataType type = serving::FromConfig(wanted.data_type());
  // What the variable dimension is left with. The model checks the shape against the bytes.
  uint64_t rest = 1;
  if (type == DataType::kString) {
    AppendElement(decoded_.emplace_front(), body);
    raw_.emplace_back(decoded_.front());
  } else {
    rest = body.size() / std::max(SizeOf(type), 1U);
    raw_.push_back(body);
  }
  for (const int64_t size : wanted.dims()) rest /= std::max<int64_t>(size, 1);

  Input& input = *message_.add_inputs();
  input.set_name(wanted.name());
  input.set_datatype(serving::ToProtocol(type));
  if (config.max_batch_size() > 0) input.add_shape(1);
  for (const int64_t size : wanted.dims()) {
    input.add_shape(size < 0 ? static_cast<int64_t>(rest) : size);
  }
  (*message_.mutable_parameters())["binary_data_output"].set_bool_param(true);
  return absl::OkStatus();
}

}  // namespace shunter::api::kserve
