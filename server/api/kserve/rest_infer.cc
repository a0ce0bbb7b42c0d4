#include "server/api/kserve/rest_infer.h"

#include <future>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/api/kserve/infer_call.h"
#include "server/api/kserve/json_tensor.h"
#include "server/api/kserve/json_writer.h"
#include "server/api/kserve/parameters.h"
#include "server/api/kserve/rest_request.h"
#include "server/serving/models.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

using Output = inference::ModelInferResponse::InferOutputTensor;

// How often a request that is waiting looks for whether its client has gone.
constexpr std::chrono::milliseconds kWatchInterval{100};

// Which outputs go after the JSON, as bytes.
struct BinaryChoice {
  bool For(size_t index) const { return index < requested.size() ? requested[index] : otherwise; }

  std::vector<bool> requested;
  bool otherwise = false;
};

absl::StatusOr<BinaryChoice> ChooseBinary(const inference::ModelInferRequest& request) {
  BinaryChoice choice;
  ASSIGN_OR_RETURN(choice.otherwise, ReadFlag(request.parameters(), "binary_data_output"));
  for (const auto& output : request.outputs()) {
    ASSIGN_OR_RETURN(const bool binary,
                     ReadFlag(output.parameters(), "binary_data", choice.otherwise));
    choice.requested.push_back(binary);
  }
  return choice;
}

absl::Status ReadBody(const HttpRequest& http, const serving::Model& model, RestRequest& request) {
  if (!http.json_length) return request.Read(http.body, {});
  const std::optional<uint64_t> length = ParseNumber<uint64_t>(*http.json_length);
  if (!length || *length > http.body.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat(kJsonLengthHeader, " is ", Quote(*http.json_length),
                     ", expected a number from 0 to the body's ", http.body.size(), " bytes"));
  }
  if (*length == 0) return request.ReadBare(http.body, model.config());
  return request.Read(http.body.substr(0, *length), http.body.substr(*length));
}

absl::Status Await(InferCall& call, const HttpRequest& http) {
  const auto promise = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> outcome = promise->get_future();
  call.Then([promise](const absl::Status& status) { promise->set_value(status); });
  while (outcome.wait_for(kWatchInterval) != std::future_status::ready) {
    if (!http.abandoned()) continue;
    call.Cancel();
    break;
  }
  return outcome.get();
}

void WriteDescription(const Output& output, std::string& json) {
  WriteKey("name", json);
  WriteString(output.name(), json);
  WriteKey("datatype", json);
  WriteString(output.datatype(), json);
  json.append(",\"shape\":[");
  for (const int64_t size : output.shape()) {
    WriteSeparator(json);
    WriteNumber(size, json);
  }
  json.push_back(']');
  if (output.parameters().empty()) return;
  // Triton's C++ client takes any parameters to include this one.
  json.append(R"(,"parameters":{"binary_data_size":0)");
  for (const auto& [name, value] : output.parameters()) {
    WriteKey(name, json);
    if (value.has_string_param()) {
      WriteString(value.string_param(), json);
    } else {
      WriteNumber(value.int64_param(), json);
    }
  }
  json.push_back('}');
}

absl::StatusOr<HttpResponse> Encode(inference::ModelInferResponse& response,
                                    const BinaryChoice& binary) {
  HttpResponse http = HttpResponse::Json("");
  std::string json = "{";
  if (!response.id().empty()) {
    WriteKey("id", json);
    WriteString(response.id(), json);
  }
  WriteKey("model_name", json);
  WriteString(response.model_name(), json);
  WriteKey("model_version", json);
  WriteString(response.model_version(), json);
  json.append(",\"outputs\":[");
  for (int index = 0; index < response.outputs_size(); ++index) {
    const Output& output = response.outputs(index);
    std::string& data = *response.mutable_raw_output_contents(index);
    WriteSeparator(json);
    json.push_back('{');
    WriteDescription(output, json);
    // Only an output in shared memory has parameters already.
    const bool here = output.parameters().empty();
    if (here && binary.For(index)) {
      absl::StrAppend(&json, ",\"parameters\":{\"binary_data_size\":", data.size(), "}");
      http.parts.push_back(std::move(data));
    } else if (here) {
      WriteKey("data", json);
      const absl::Status written =
          WriteTensor(serving::FromProtocol(output.datatype()), data, json);
      if (!written.ok()) return WithContext(written, "output " + Quote(output.name()));
    }
    json.push_back('}');
  }
  json.append("]}");
  if (http.parts.size() > 1) {
    http.content_type = "application/octet-stream";
    http.headers.emplace_back(kJsonLengthHeader, std::to_string(json.size()));
  }
  http.parts.front() = std::move(json);
  return http;
}

}  // namespace

absl::StatusOr<HttpResponse> RestInfer(Endpoint& endpoint, const std::string& model,
                                       const std::string& version, const HttpRequest& http) {
  RestRequest request;
  {
    // First, so that a wrong name is reported whatever the body holds.
    ASSIGN_OR_RETURN(const auto found, endpoint.models().Find(model, version));
    RETURN_IF_ERROR(ReadBody(http, *found, request));
  }
  request.message().set_model_name(model);
  request.message().set_model_version(version);
  ASSIGN_OR_RETURN(const BinaryChoice binary, ChooseBinary(request.message()));

  inference::ModelInferResponse response;
  const auto call = std::make_shared<InferCall>(endpoint, request.message(), response);
  const std::optional<absl::Status> outcome = call->Start(request.raw());
  RETURN_IF_ERROR(outcome ? *outcome : Await(*call, http));
  ASSIGN_OR_RETURN(HttpResponse encoded, Encode(response, binary));
  encoded.held = call;
  return encoded;
}

}  // namespace shunter::api::kserve
