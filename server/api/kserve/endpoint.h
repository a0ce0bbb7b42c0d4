#pragma once

#include <functional>

#include "absl/status/status.h"
#include "base/log/log.h"
#include "inference/grpc_service.pb.h"
#include "server/api/kserve/byte_budget.h"
#include "server/api/kserve/limits.h"
#include "server/api/kserve/shared_memory.h"

namespace shunter {
class TaskRunner;
namespace control {
class Daemon;
}
namespace serving {
class Models;
}
}  // namespace shunter

namespace shunter::api::kserve {

struct EndpointOptions {
  bool allow_system_shared_memory = false;
  bool allow_cuda_shared_memory = false;
  // Only reported.
  log::Level log_level = log::Level::kInfo;
  // Whose requests it answers.
  uint32_t tenant = 0;
  // Whether the whole server is.
  std::function<bool()> ready;
};

// The KServe protocol with Triton's extensions, free of any transport. Inference is InferCall's.
// Each tenant has one, and so regions of its own. It must outlive the servers that use it.
// Thread-safe.
class Endpoint {
 public:
  using Done = std::function<void(const absl::Status&)>;

  Endpoint(control::Daemon& daemon, serving::Models& models, EndpointOptions options);

  control::Daemon& daemon() const { return daemon_; }
  uint32_t tenant() const { return tenant_; }
  serving::Models& models() const { return models_; }
  TaskRunner& copiers() const { return copiers_; }
  const Regions& regions() const { return regions_; }
  ByteBudget& region_input_budget() { return region_input_budget_; }

  absl::Status Answer(const inference::ServerLiveRequest& request,
                      inference::ServerLiveResponse& response);
  absl::Status Answer(const inference::ServerReadyRequest& request,
                      inference::ServerReadyResponse& response);
  absl::Status Answer(const inference::ServerMetadataRequest& request,
                      inference::ServerMetadataResponse& response);
  absl::Status Answer(const inference::ModelReadyRequest& request,
                      inference::ModelReadyResponse& response);
  absl::Status Answer(const inference::ModelMetadataRequest& request,
                      inference::ModelMetadataResponse& response);
  absl::Status Answer(const inference::ModelConfigRequest& request,
                      inference::ModelConfigResponse& response);
  absl::Status Answer(const inference::ModelStatisticsRequest& request,
                      inference::ModelStatisticsResponse& response);
  // Reads the disk.
  absl::Status Answer(const inference::RepositoryIndexRequest& request,
                      inference::RepositoryIndexResponse& response);

  // `done` is called once, perhaps before these return.
  void Load(const inference::RepositoryModelLoadRequest& request, Done done);
  void Unload(const inference::RepositoryModelUnloadRequest& request, Done done);
  void Register(const inference::CudaSharedMemoryRegisterRequest& request, const Done& done);

  absl::Status Answer(const inference::SystemSharedMemoryStatusRequest& request,
                      inference::SystemSharedMemoryStatusResponse& response);
  absl::Status Answer(const inference::SystemSharedMemoryRegisterRequest& request,
                      inference::SystemSharedMemoryRegisterResponse& response);
  absl::Status Answer(const inference::SystemSharedMemoryUnregisterRequest& request,
                      inference::SystemSharedMemoryUnregisterResponse& response);
  absl::Status Answer(const inference::CudaSharedMemoryStatusRequest& request,
                      inference::CudaSharedMemoryStatusResponse& response);
  absl::Status Answer(const inference::CudaSharedMemoryUnregisterRequest& request,
                      inference::CudaSharedMemoryUnregisterResponse& response);

  // These refuse any setting that differs from what they report.
  absl::Status Answer(const inference::TraceSettingRequest& request,
                      inference::TraceSettingResponse& response);
  absl::Status Answer(const inference::LogSettingsRequest& request,
                      inference::LogSettingsResponse& response);

 private:
  control::Daemon& daemon_;
  serving::Models& models_;
  TaskRunner& copiers_;
  const log::Level log_level_;
  const uint32_t tenant_;
  const std::function<bool()> ready_;
  Regions regions_;
  ByteBudget region_input_budget_{kMaxRegionInputBytes};
};

}  // namespace shunter::api::kserve
