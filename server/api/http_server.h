#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/status.h"
#include "base/file.h"
#include "server/api/address.h"
#include "server/api/domains.h"
#include "server/api/kserve/http_connection.h"
#include "server/api/kserve/limits.h"

namespace shunter::api {

// Serves metrics, health, the status page and KServe's routes until it is destroyed. Each
// connection has a thread, so none waits for another. At the limit, the one that has been idle
// longest makes way.
class HttpServer {
 public:
  // `tls` is null for none.
  HttpServer(Domains& domains, TlsFiles* tls);
  // Waits for the requests that are left, so stop the domains first.
  ~HttpServer();

  // Fills in the port if it was 0.
  absl::Status Start(Address& address);

 private:
  struct Connection {
    // Null once it has ended.
    std::unique_ptr<kserve::HttpSocket> socket;
    std::thread thread;
  };
  using Connections = std::list<Connection>;

  void Accept();
  // These two are called with the lock held.
  void Admit(UniqueFd socket);
  bool EndIdlest();
  void Serve(Connections::iterator connection);

  const kserve::HttpRoutes routes_;
  TlsFiles* const tls_;
  kserve::ByteBudget bodies_{kserve::kMaxHttpBodyBytes};
  UniqueFd listener_;
  std::thread acceptor_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  Connections open_;
  // The last to end. The next one joins its thread.
  Connections ended_;
};

}  // namespace shunter::api
