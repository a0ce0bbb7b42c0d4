#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "server/api/address.h"
#include "server/control/daemon.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace shunter::api {

namespace kserve {
class Endpoint;
}

// Serves the native API, KServe's, health and reflection until it is destroyed.
class GrpcServer {
 public:
  GrpcServer(control::Daemon& daemon, kserve::Endpoint& endpoint, const std::string& local_socket);
  // Cancels the calls that are left, so stop the daemon first.
  ~GrpcServer();

  // Fills in the port if it was 0. An empty `socket` means none.
  absl::Status Start(Address& address, const std::filesystem::path& socket,
                     std::chrono::seconds lease);

 private:
  control::Daemon& daemon_;
  std::unique_ptr<grpc::Service> native_;
  std::unique_ptr<grpc::Service> kserve_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace shunter::api
