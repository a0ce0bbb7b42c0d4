#pragma once

#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "server/api/address.h"
#include "server/control/daemon.h"

namespace httplib {
class Server;
}  // namespace httplib

namespace shunter::api {

// Serves /metrics, /healthz and /readyz until it is destroyed.
class HttpServer {
 public:
  explicit HttpServer(control::Daemon& daemon);
  ~HttpServer();

  // Fills in the port if it was 0.
  absl::Status Start(Address& address);

 private:
  std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

}  // namespace shunter::api
