#pragma once

#include "server/api/access/gate.h"

namespace grpc {
class ServerBuilder;
}

namespace shunter::api {

// Keeps gRPC's reflection service from those who have no role.
void GuardReflection(grpc::ServerBuilder& builder, const Gate& gate);

}  // namespace shunter::api
