#include "server/api/http_server.h"

#include <httplib.h>

namespace shunter::api {

HttpServer::HttpServer(control::Daemon& daemon) : server_(std::make_unique<httplib::Server>()) {
  using httplib::Request;
  using httplib::Response;
  server_->Get("/healthz", [](const Request&, Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server_->Get("/readyz", [&daemon](const Request&, Response& response) {
    const bool ready = daemon.supervisor().ready();
    response.status = ready ? 200 : 503;
    response.set_content(ready ? "ready\n" : "not ready\n", "text/plain");
  });
  server_->Get("/metrics", [&daemon](const Request&, Response& response) {
    response.set_content(daemon.RenderMetrics(), "text/plain; version=0.0.4; charset=utf-8");
  });
  server_->set_payload_max_length(4096);
  // Each open connection holds one of a few threads, so none is kept open.
  server_->set_keep_alive_max_count(1);
  server_->set_keep_alive_timeout(2);
  // The library's default would let two daemons share the port.
  server_->set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
}

HttpServer::~HttpServer() {
  if (!thread_.joinable()) return;
  server_->stop();
  thread_.join();
}

absl::Status HttpServer::Start(Address& address) {
  const std::string where = address.ToString();
  if (address.port == 0) {
    address.port = server_->bind_to_any_port(address.host);
  } else if (!server_->bind_to_port(address.host, address.port)) {
    address.port = -1;
  }
  if (address.port < 0) return absl::UnavailableError("cannot serve HTTP on " + where);
  thread_ = std::thread([this] { server_->listen_after_bind(); });
  // stop() does nothing to a server that has not begun to run.
  while (!server_->is_running()) std::this_thread::yield();
  return absl::OkStatus();
}

}  // namespace shunter::api
