#pragma once

#include <memory>

namespace grpc {
class Service;
}

namespace shunter::api::kserve {

class Endpoint;

// inference.GRPCInferenceService.
std::unique_ptr<grpc::Service> MakeGrpcService(Endpoint& endpoint);

}  // namespace shunter::api::kserve
