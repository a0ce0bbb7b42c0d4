#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "proto/ipc/socket.h"
#include "server/api/domains.h"

namespace shunter::api {

// Serves the local socket (shunter/local/v1/local.proto) on one thread, which never blocks on a
// client. A connection is the session whose token it presents, and so that session's tenant. It can
// do only what needs the role invoke, which opening the session took.
class LocalServer {
 public:
  explicit LocalServer(Domains& domains) : domains_(domains) {}
  ~LocalServer();

  // Listens under a new name in the abstract namespace, which reaches just those processes that
  // loopback does, and beside `grpc_socket` if there is one.
  absl::Status Start(const std::filesystem::path& grpc_socket);
  const std::string& name() const { return name_; }

 private:
  class Peer;

  absl::Status Watch(int fd);
  void Serve();
  void Accept(int listener);
  void Drop(int fd);

  Domains& domains_;
  std::string name_;
  std::filesystem::path path_;
  UniqueFd epoll_;
  UniqueFd stop_;
  std::vector<UniqueFd> listeners_;
  std::map<int, std::shared_ptr<Peer>> peers_;
  // Those that may have yet to join, oldest first.
  std::deque<std::weak_ptr<Peer>> strangers_;
  std::thread thread_;
};

}  // namespace shunter::api
