#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/api/access/gate.h"

namespace shunter::api {

// The service shunter.v1.Shunter. It only translates.
std::unique_ptr<grpc::Service> MakeNativeService(const Gate& gate, const std::string& local_socket);

}  // namespace shunter::api
