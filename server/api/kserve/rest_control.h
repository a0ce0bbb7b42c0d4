// The REST routes other than inference: each turns HTTP into one of the Endpoint's calls.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/api/kserve/http_message.h"

namespace shunter::api::kserve {

class Endpoint;

// A request that has matched a route. What the path does not give is empty.
struct RestCall {
  Endpoint& endpoint;
  const HttpRequest& http;
  // Of a model or a region.
  std::string name;
  std::string version;
};

using RestResult = absl::StatusOr<HttpResponse>;

RestResult ServerLive(const RestCall& call);
RestResult ServerReady(const RestCall& call);
RestResult ServerMetadata(const RestCall& call);
RestResult ModelReady(const RestCall& call);
RestResult ModelMetadata(const RestCall& call);
RestResult ModelConfig(const RestCall& call);
RestResult ModelStatistics(const RestCall& call);
RestResult RepositoryIndex(const RestCall& call);
RestResult LoadModel(const RestCall& call);
RestResult UnloadModel(const RestCall& call);
RestResult SystemRegionStatus(const RestCall& call);
RestResult RegisterSystemRegion(const RestCall& call);
RestResult UnregisterSystemRegion(const RestCall& call);
RestResult CudaRegionStatus(const RestCall& call);
RestResult RegisterCudaRegion(const RestCall& call);
RestResult UnregisterCudaRegion(const RestCall& call);
RestResult TraceSettings(const RestCall& call);
RestResult LogSettings(const RestCall& call);

}  // namespace shunter::api::kserve
