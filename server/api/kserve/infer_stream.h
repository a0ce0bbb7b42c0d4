#pragma once

#include "server/api/kserve/endpoint.h"
#include "server/api/reactors.h"

namespace shunter::api::kserve {

using InferStreamReactor =
    grpc::ServerBidiReactor<inference::ModelInferRequest, inference::ModelStreamInferResponse>;

// ModelStreamInfer. Its requests run at the same time, and are answered in the order they came. One
// that fails does not end the stream.
InferStreamReactor* StartInferStream(CallRecord call, Time deadline);

}  // namespace shunter::api::kserve
