#include "server/api/kserve/endpoint.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/control/daemon.h"
#include "server/serving/models.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {
namespace {

template <typename Tensor>
void Describe(const Tensor& tensor, bool batched,
              inference::ModelMetadataResponse::TensorMetadata& metadata) {
  metadata.set_name(tensor.name());
  metadata.set_datatype(serving::ToProtocol(serving::FromConfig(tensor.data_type())));
  if (batched) metadata.add_shape(-1);
  metadata.mutable_shape()->MergeFrom(tensor.dims());
}

// One version of a model, or all that are serving if `version` is empty.
absl::StatusOr<std::vector<std::shared_ptr<serving::Model>>> FindVersions(
    serving::Models& models, const std::string& name, const std::string& version) {
  ASSIGN_OR_RETURN(auto model, models.Find(name, version));
  std::vector<std::shared_ptr<serving::Model>> versions;
  if (version.empty()) versions = models.List(name);
  if (versions.empty()) versions.push_back(std::move(model));
  return versions;
}

// Clients of the JSON form expect every duration, even one that has counted nothing.
void AddMissingDurations(inference::ModelStatistics& statistics) {
  inference::InferStatistics& all = *statistics.mutable_inference_stats();
  all.mutable_success();
  all.mutable_fail();
  all.mutable_queue();
  all.mutable_compute_input();
  all.mutable_compute_infer();
  all.mutable_compute_output();
  all.mutable_cache_hit();
  all.mutable_cache_miss();
  for (inference::InferBatchStatistics& batch : *statistics.mutable_batch_stats()) {
    batch.mutable_compute_input();
    batch.mutable_compute_infer();
    batch.mutable_compute_output();
  }
}

absl::Status CheckNoRepositoryName(const std::string& name) {
  if (name.empty()) return absl::OkStatus();
  return absl::UnimplementedError("repository_name is " + Quote(name) +
                                  ", but repositories have no names; leave it empty");
}

absl::StatusOr<std::optional<inference::ModelConfig>> ReadLoad(
    const inference::RepositoryModelLoadRequest& request) {
  RETURN_IF_ERROR(CheckNoRepositoryName(request.repository_name()));
  for (const auto& [name, value] : request.parameters()) {
    if (name.starts_with("file:")) {
      return absl::UnimplementedError("the parameter " + Quote(name) +
                                      " sends a model file, which is not supported; put the file "
                                      "in the model repository");
    }
    if (name != "config") {
      return absl::InvalidArgumentError("a load takes the parameter \"config\", not " +
                                        Quote(name));
    }
  }
  if (request.parameters().empty()) return std::nullopt;
  const inference::ModelRepositoryParameter& json = request.parameters().begin()->second;
  if (!json.has_string_param()) {
    return absl::InvalidArgumentError("the parameter \"config\" must be a string of JSON");
  }
  if (json.string_param().empty()) return std::nullopt;
  if (json.string_param().size() > kMaxControlBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the parameter \"config\" has ", json.string_param().size(),
                     " bytes; the limit is ", FormatBytes(kMaxControlBytes)));
  }
  inference::ModelConfig config;
  const auto parsed = google::protobuf::util::JsonStringToMessage(json.string_param(), &config);
  if (parsed.ok()) return config;
  return absl::InvalidArgumentError(
      "the parameter \"config\" is not a model configuration in JSON: " +
      Printable(std::string(parsed.message())));
}

// Whether to unload the model's dependents too.
absl::StatusOr<bool> ReadUnload(const inference::RepositoryModelUnloadRequest& request) {
  RETURN_IF_ERROR(CheckNoRepositoryName(request.repository_name()));
  const auto found = request.parameters().find("unload_dependents");
  if (found == request.parameters().end()) return false;
  if (found->second.has_bool_param()) return found->second.bool_param();
  return absl::InvalidArgumentError("the parameter \"unload_dependents\" must be true or false");
}

}  // namespace

Endpoint::Endpoint(control::Daemon& daemon, serving::Models& models, EndpointOptions options)
    : daemon_(daemon),
      models_(models),
      copiers_(daemon.services().copiers),
      log_level_(options.log_level),
      tenant_(options.tenant),
      ready_(std::move(options.ready)),
      regions_(options.allow_system_shared_memory, options.allow_cuda_shared_memory) {}

absl::Status Endpoint::Answer(const inference::ServerLiveRequest& /*request*/,
                              inference::ServerLiveResponse& response) {
  response.set_live(true);
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ServerReadyRequest& /*request*/,
                              inference::ServerReadyResponse& response) {
  response.set_ready(ready_());
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ServerMetadataRequest& /*request*/,
                              inference::ServerMetadataResponse& response) {
  response.set_name("shunter");
  response.set_version(SHUNTER_VERSION);
  for (const char* extension :
       {"classification", "model_repository", "model_repository(unload_dependents)",
        "schedule_policy", "model_configuration", "binary_tensor_data", "statistics"}) {
    response.add_extensions(extension);
  }
  if (regions_.allows(Region::Kind::kSystem)) response.add_extensions("system_shared_memory");
  if (regions_.allows(Region::Kind::kCuda)) response.add_extensions("cuda_shared_memory");
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ModelReadyRequest& request,
                              inference::ModelReadyResponse& response) {
  response.set_ready(models_.CheckReady(request.name(), request.version()).ok());
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ModelMetadataRequest& request,
                              inference::ModelMetadataResponse& response) {
  ASSIGN_OR_RETURN(const auto versions, FindVersions(models_, request.name(), request.version()));
  for (const auto& model : versions) response.add_versions(std::to_string(model->version()));
  const inference::ModelConfig& config = versions.back()->config();
  response.set_name(config.name());
  response.set_platform(config.platform().empty() ? config.backend() : config.platform());
  const bool batched = config.max_batch_size() > 0;
  for (const auto& input : config.input()) Describe(input, batched, *response.add_inputs());
  for (const auto& output : config.output()) Describe(output, batched, *response.add_outputs());
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ModelConfigRequest& request,
                              inference::ModelConfigResponse& response) {
  ASSIGN_OR_RETURN(const auto model, models_.Find(request.name(), request.version()));
  *response.mutable_config() = model->config();
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::ModelStatisticsRequest& request,
                              inference::ModelStatisticsResponse& response) {
  std::vector<std::shared_ptr<serving::Model>> listed;
  if (request.name().empty()) {
    listed = models_.List("");
  } else {
    ASSIGN_OR_RETURN(listed, FindVersions(models_, request.name(), request.version()));
  }
  for (const auto& model : listed) {
    inference::ModelStatistics& statistics = *response.add_model_stats();
    statistics = model->profile().statistics.Read();
    statistics.set_name(model->name());
    statistics.set_version(std::to_string(model->version()));
    AddMissingDurations(statistics);
  }
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::RepositoryIndexRequest& request,
                              inference::RepositoryIndexResponse& response) {
  RETURN_IF_ERROR(CheckNoRepositoryName(request.repository_name()));
  inference::RepositoryIndexResponse index = models_.Index();
  for (auto& model : *index.mutable_models()) {
    if (!request.ready() || model.state() == "READY") *response.add_models() = std::move(model);
  }
  return absl::OkStatus();
}

void Endpoint::Load(const inference::RepositoryModelLoadRequest& request, Done done) {
  auto config = ReadLoad(request);
  if (!config.ok()) return done(config.status());
  auto ticket = daemon_.services().admission.Enter();
  if (!ticket.ok()) return done(ticket.status());
  models_.Load(request.model_name(), *std::move(config),
               [held = std::shared_ptr<void>(*std::move(ticket)),
                done = std::move(done)](const absl::Status& status) { done(status); });
}

void Endpoint::Unload(const inference::RepositoryModelUnloadRequest& request, Done done) {
  const absl::StatusOr<bool> dependents = ReadUnload(request);
  if (!dependents.ok()) return done(dependents.status());
  auto ticket = daemon_.services().admission.Enter();
  if (!ticket.ok()) return done(ticket.status());
  models_.Unload(request.model_name(), *dependents,
                 [held = std::shared_ptr<void>(*std::move(ticket)),
                  done = std::move(done)](const absl::Status& status) { done(status); });
}

absl::Status Endpoint::Answer(const inference::SystemSharedMemoryStatusRequest& request,
                              inference::SystemSharedMemoryStatusResponse& response) {
  ASSIGN_OR_RETURN(const auto listed, regions_.List(Region::Kind::kSystem, request.name()));
  for (const auto& region : listed) {
    auto& status = (*response.mutable_regions())[region->name];
    status.set_name(region->name);
    status.set_key(region->key);
    status.set_offset(region->offset);
    status.set_byte_size(region->size);
  }
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::SystemSharedMemoryRegisterRequest& request,
                              inference::SystemSharedMemoryRegisterResponse& /*response*/) {
  return regions_.RegisterSystem(request.name(), request.key(), request.offset(),
                                 request.byte_size());
}

absl::Status Endpoint::Answer(const inference::SystemSharedMemoryUnregisterRequest& request,
                              inference::SystemSharedMemoryUnregisterResponse& /*response*/) {
  regions_.Unregister(Region::Kind::kSystem, request.name());
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::CudaSharedMemoryStatusRequest& request,
                              inference::CudaSharedMemoryStatusResponse& response) {
  ASSIGN_OR_RETURN(const auto listed, regions_.List(Region::Kind::kCuda, request.name()));
  for (const auto& region : listed) {
    auto& status = (*response.mutable_regions())[region->name];
    status.set_name(region->name);
    status.set_device_id(region->device_id);
    status.set_byte_size(region->size);
  }
  return absl::OkStatus();
}

void Endpoint::Register(const inference::CudaSharedMemoryRegisterRequest& request,
                        const Done& done) {
  regions_.RegisterCuda({.name = request.name(),
                         .key = request.raw_handle(),
                         .size = request.byte_size(),
                         .device_id = request.device_id()},
                        daemon_.services(), done);
}

// perf_analyzer calls this whichever kind of shared memory it uses.
absl::Status Endpoint::Answer(const inference::CudaSharedMemoryUnregisterRequest& request,
                              inference::CudaSharedMemoryUnregisterResponse& /*response*/) {
  regions_.Unregister(Region::Kind::kCuda, request.name());
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::TraceSettingRequest& request,
                              inference::TraceSettingResponse& response) {
  if (!request.model_name().empty()) {
    RETURN_IF_ERROR(models_.Find(request.model_name(), "").status());
  }
  auto& settings = *response.mutable_settings();
  for (const auto& [name, value] : {std::pair("trace_level", "OFF"),
                                    {"trace_rate", "1000"},
                                    {"trace_count", "-1"},
                                    {"log_frequency", "0"},
                                    {"trace_file", ""},
                                    {"trace_mode", "triton"}}) {
    settings[name].add_value(value);
  }
  for (const auto& [name, wanted] : request.settings()) {
    // No value asks for the default.
    if (wanted.value().empty()) continue;
    const auto found = settings.find(name);
    if (found == settings.end() || !std::ranges::equal(wanted.value(), found->second.value())) {
      return absl::UnimplementedError("the trace setting " + Quote(name) +
                                      " cannot be changed: Triton's tracing is not supported");
    }
  }
  return absl::OkStatus();
}

absl::Status Endpoint::Answer(const inference::LogSettingsRequest& request,
                              inference::LogSettingsResponse& response) {
  auto& settings = *response.mutable_settings();
  settings["log_file"].set_string_param("");
  settings["log_error"].set_bool_param(true);
  settings["log_warning"].set_bool_param(log_level_ <= log::Level::kWarning);
  settings["log_info"].set_bool_param(log_level_ <= log::Level::kInfo);
  settings["log_verbose_level"].set_uint32_param(log_level_ == log::Level::kDebug ? 1 : 0);
  settings["log_format"].set_string_param("default");
  for (const auto& [name, wanted] : request.settings()) {
    if (wanted.ByteSizeLong() == 0) continue;
    const auto found = settings.find(name);
    if (found == settings.end() ||
        wanted.SerializeAsString() != found->second.SerializeAsString()) {
      return absl::UnimplementedError("the log setting " + Quote(name) +
                                      " cannot be changed while the daemon runs; see --log-level "
                                      "and --log-format");
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::api::kserve
