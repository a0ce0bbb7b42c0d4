#pragma once

#include <memory>

#include "server/api/access/gate.h"

namespace grpc {
class Service;
}

namespace shunter::api::kserve {

// inference.GRPCInferenceService.
std::unique_ptr<grpc::Service> MakeGrpcService(const Gate& gate);

}  // namespace shunter::api::kserve
