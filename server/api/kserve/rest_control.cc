#include "server/api/kserve/rest_control.h"

#include <future>
#include <map>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "server/api/kserve/endpoint.h"
#include "server/api/kserve/json_reader.h"
#include "server/api/kserve/json_writer.h"
#include "server/serving/models.h"

namespace shunter::api::kserve {
namespace {

using Member = absl::FunctionRef<absl::Status(JsonReader&, const std::string& key)>;

// No body is the same as an empty object.
absl::Status ReadBody(const RestCall& call, Member member) {
  if (call.http.body.empty()) return absl::OkStatus();
  JsonReader reader(call.http.body);
  return reader.ReadDocument(
      [&](const std::string& key) { return WithContext(member(reader, key), Quote(key)); });
}

template <typename Response, typename Request>
absl::StatusOr<Response> Ask(const RestCall& call, const Request& request) {
  Response response;
  RETURN_IF_ERROR(call.endpoint.Answer(request, response));
  return response;
}

template <typename Request>
Request Named(const RestCall& call) {
  Request request;
  request.set_name(call.name);
  if constexpr (requires { request.version(); }) request.set_version(call.version);
  return request;
}

HttpResponse ToJson(const google::protobuf::Message& message) {
  std::string json;
  WriteMessage(message, json);
  return HttpResponse::Json(std::move(json));
}

template <typename Response>
RestResult ToJson(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  return ToJson(*response);
}

RestResult ToEmpty(const absl::Status& status) {
  if (!status.ok()) return status;
  return HttpResponse();
}

RestResult Await(absl::FunctionRef<void(const Endpoint::Done&)> start) {
  const auto promise = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> outcome = promise->get_future();
  start([promise](const absl::Status& status) { promise->set_value(status); });
  return ToEmpty(outcome.get());
}

// Protobuf's maps have no order.
template <typename Value>
std::map<std::string, Value> Sorted(const google::protobuf::Map<std::string, Value>& map) {
  return {map.begin(), map.end()};
}

template <typename Response>
RestResult ListRegions(const absl::StatusOr<Response>& response) {
  if (!response.ok()) return response.status();
  std::string json = "[";
  for (const auto& [name, region] : Sorted(response->regions())) {
    WriteSeparator(json);
    WriteMessage(region, json);
  }
  return HttpResponse::Json(json + "]");
}

template <typename Request>
RestResult ChangeRepository(const RestCall& call,
                            void (Endpoint::*change)(const Request&, Endpoint::Done)) {
  Request request;
  request.set_model_name(call.name);
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) {
    if (key != "parameters") return reader.Skip();
    return reader.ReadObject([&](const std::string& name) -> absl::Status {
      inference::ModelRepositoryParameter& value = (*request.mutable_parameters())[name];
      if (reader.Peek() == JsonReader::Kind::kString) {
        return reader.ReadText(*value.mutable_string_param());
      }
      // The endpoint says what type it wanted.
      if (reader.Peek() != JsonReader::Kind::kLiteral) return reader.Skip();
      ASSIGN_OR_RETURN(const std::string_view literal, reader.ReadLiteral());
      if (literal == "true" || literal == "false") value.set_bool_param(literal == "true");
      return absl::OkStatus();
    });
  }));
  return Await([&](const Endpoint::Done& done) { (call.endpoint.*change)(request, done); });
}

absl::Status ReadHandle(JsonReader& reader, std::string& handle) {
  return reader.ReadObject([&](const std::string& key) -> absl::Status {
    if (key != "b64") return reader.Skip();
    std::string text;
    RETURN_IF_ERROR(reader.ReadText(text));
    if (absl::Base64Unescape(text, &handle)) return absl::OkStatus();
    return absl::InvalidArgumentError("\"b64\" is not base64");
  });
}

absl::Status ReadTraceValue(JsonReader& reader,
                            inference::TraceSettingRequest::SettingValue& setting) {
  if (reader.Peek() == JsonReader::Kind::kArray) {
    return reader.ReadArray([&] { return ReadTraceValue(reader, setting); });
  }
  if (reader.Peek() != JsonReader::Kind::kLiteral) return reader.ReadText(*setting.add_value());
  ASSIGN_OR_RETURN(const std::string_view literal, reader.ReadLiteral());
  setting.add_value(std::string(literal));
  return absl::OkStatus();
}

absl::Status ReadLogValue(JsonReader& reader,
                          inference::LogSettingsRequest::SettingValue& setting) {
  if (reader.Peek() != JsonReader::Kind::kLiteral) {
    return reader.ReadText(*setting.mutable_string_param());
  }
  ASSIGN_OR_RETURN(const std::string_view literal, reader.ReadLiteral());
  if (literal == "true" || literal == "false") {
    setting.set_bool_param(literal == "true");
  } else if (const auto number = ParseNumber<uint32_t>(literal)) {
    setting.set_uint32_param(*number);
  } else {
    setting.set_string_param(std::string(literal));
  }
  return absl::OkStatus();
}

}  // namespace

RestResult ServerLive(const RestCall& /*call*/) { return HttpResponse(); }

// KServe has these two say no with a 4xx.
RestResult ServerReady(const RestCall& call) {
  ASSIGN_OR_RETURN(const auto response,
                   Ask<inference::ServerReadyResponse>(call, inference::ServerReadyRequest()));
  return response.ready() ? HttpResponse() : HttpResponse::Error(400, "the server is not ready");
}

RestResult ModelReady(const RestCall& call) {
  const absl::Status ready = call.endpoint.models().CheckReady(call.name, call.version);
  return ready.ok() ? HttpResponse() : HttpResponse::Error(400, std::string(ready.message()));
}

RestResult ServerMetadata(const RestCall& call) {
  return ToJson(Ask<inference::ServerMetadataResponse>(call, inference::ServerMetadataRequest()));
}

RestResult ModelMetadata(const RestCall& call) {
  return ToJson(
      Ask<inference::ModelMetadataResponse>(call, Named<inference::ModelMetadataRequest>(call)));
}

RestResult ModelConfig(const RestCall& call) {
  ASSIGN_OR_RETURN(const auto response, Ask<inference::ModelConfigResponse>(
                                            call, Named<inference::ModelConfigRequest>(call)));
  return ToJson(response.config());
}

RestResult ModelStatistics(const RestCall& call) {
  return ToJson(Ask<inference::ModelStatisticsResponse>(
      call, Named<inference::ModelStatisticsRequest>(call)));
}

RestResult RepositoryIndex(const RestCall& call) {
  inference::RepositoryIndexRequest request;
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) -> absl::Status {
    if (key != "ready") return reader.Skip();
    ASSIGN_OR_RETURN(const bool ready, reader.ReadBool());
    request.set_ready(ready);
    return absl::OkStatus();
  }));
  ASSIGN_OR_RETURN(const auto index, Ask<inference::RepositoryIndexResponse>(call, request));
  std::string json = "[";
  for (const auto& model : index.models()) {
    WriteSeparator(json);
    json.push_back('{');
    for (const auto& [key, value] : {std::pair("name", &model.name()),
                                     {"version", &model.version()},
                                     {"state", &model.state()},
                                     {"reason", &model.reason()}}) {
      if (value->empty()) continue;
      WriteKey(key, json);
      WriteString(*value, json);
    }
    json.push_back('}');
  }
  return HttpResponse::Json(json + "]");
}

RestResult LoadModel(const RestCall& call) { return ChangeRepository(call, &Endpoint::Load); }

RestResult UnloadModel(const RestCall& call) { return ChangeRepository(call, &Endpoint::Unload); }

RestResult SystemRegionStatus(const RestCall& call) {
  return ListRegions(Ask<inference::SystemSharedMemoryStatusResponse>(
      call, Named<inference::SystemSharedMemoryStatusRequest>(call)));
}

RestResult RegisterSystemRegion(const RestCall& call) {
  auto request = Named<inference::SystemSharedMemoryRegisterRequest>(call);
  bool sized = false;
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) -> absl::Status {
    if (key == "key") return reader.ReadText(*request.mutable_key());
    if (key != "offset" && key != "byte_size") return reader.Skip();
    ASSIGN_OR_RETURN(const uint64_t number, reader.ReadUnsigned());
    if (key == "offset") {
      request.set_offset(number);
    } else {
      request.set_byte_size(number);
      sized = true;
    }
    return absl::OkStatus();
  }));
  if (!sized) return absl::InvalidArgumentError("the request has no \"byte_size\"");
  return ToEmpty(Ask<inference::SystemSharedMemoryRegisterResponse>(call, request).status());
}

RestResult UnregisterSystemRegion(const RestCall& call) {
  const auto request = Named<inference::SystemSharedMemoryUnregisterRequest>(call);
  return ToEmpty(Ask<inference::SystemSharedMemoryUnregisterResponse>(call, request).status());
}

RestResult CudaRegionStatus(const RestCall& call) {
  return ListRegions(Ask<inference::CudaSharedMemoryStatusResponse>(
      call, Named<inference::CudaSharedMemoryStatusRequest>(call)));
}

RestResult RegisterCudaRegion(const RestCall& call) {
  auto request = Named<inference::CudaSharedMemoryRegisterRequest>(call);
  bool sized = false;
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) -> absl::Status {
    if (key == "raw_handle") return ReadHandle(reader, *request.mutable_raw_handle());
    if (key == "device_id") {
      ASSIGN_OR_RETURN(const int64_t id, reader.ReadSigned());
      request.set_device_id(id);
      return absl::OkStatus();
    }
    if (key != "byte_size") return reader.Skip();
    ASSIGN_OR_RETURN(const uint64_t size, reader.ReadUnsigned());
    request.set_byte_size(size);
    sized = true;
    return absl::OkStatus();
  }));
  if (!sized) return absl::InvalidArgumentError("the request has no \"byte_size\"");
  return Await([&](const Endpoint::Done& done) { call.endpoint.Register(request, done); });
}

RestResult UnregisterCudaRegion(const RestCall& call) {
  const auto request = Named<inference::CudaSharedMemoryUnregisterRequest>(call);
  return ToEmpty(Ask<inference::CudaSharedMemoryUnregisterResponse>(call, request).status());
}

RestResult TraceSettings(const RestCall& call) {
  inference::TraceSettingRequest request;
  request.set_model_name(call.name);
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) {
    return ReadTraceValue(reader, (*request.mutable_settings())[key]);
  }));
  ASSIGN_OR_RETURN(const auto response, Ask<inference::TraceSettingResponse>(call, request));
  std::string json = "{";
  for (const auto& [name, setting] : Sorted(response.settings())) {
    const bool list = name == "trace_level";
    WriteKey(name, json);
    if (list) json.push_back('[');
    WriteString(setting.value(0), json);
    if (list) json.push_back(']');
  }
  return HttpResponse::Json(json + "}");
}

RestResult LogSettings(const RestCall& call) {
  inference::LogSettingsRequest request;
  RETURN_IF_ERROR(ReadBody(call, [&](JsonReader& reader, const std::string& key) {
    return ReadLogValue(reader, (*request.mutable_settings())[key]);
  }));
  ASSIGN_OR_RETURN(const auto response, Ask<inference::LogSettingsResponse>(call, request));
  std::string json = "{";
  for (const auto& [name, setting] : Sorted(response.settings())) {
    WriteKey(name, json);
    if (setting.has_bool_param()) {
      WriteNumber(setting.bool_param(), json);
    } else if (setting.has_uint32_param()) {
      WriteNumber(setting.uint32_param(), json);
    } else {
      WriteString(setting.string_param(), json);
    }
  }
  return HttpResponse::Json(json + "}");
}

}  // namespace shunter::api::kserve
