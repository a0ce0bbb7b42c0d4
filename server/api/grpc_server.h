#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "server/api/address.h"
#include "server/api/domains.h"
#include "server/api/unix_listener.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace shunter::api {

// Serves the native API, KServe's, health and reflection until it is destroyed.
class GrpcServer {
 public:
  // `tls` is null for none.
  GrpcServer(Domains& domains, TlsFiles* tls);
  // Cancels the calls that are left, so stop the domains first.
  ~GrpcServer();

  // Fills in the port if it was 0. An empty `socket` means none. It never has TLS.
  absl::Status Start(Address& address, const std::filesystem::path& socket,
                     const std::string& local_socket, std::chrono::seconds lease);

 private:
  Domains& domains_;
  TlsFiles* const tls_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Service> native_;
  std::unique_ptr<grpc::Service> kserve_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<UnixListener> listener_;
};

}  // namespace shunter::api
