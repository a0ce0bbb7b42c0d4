#pragma once

#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::client::internal {

// The client's end of the local socket (shunter/local/v1/local.proto). Thread-safe.
class LocalSocket {
 public:
  struct Answer {
    local::v1::Reply reply;
    std::vector<UniqueFd> fds;
  };

  explicit LocalSocket(UniqueFd socket) : socket_(std::move(socket)) {}

  // Fails if the reply does.
  absl::StatusOr<Answer> Call(const local::v1::Request& request, std::span<const int> fds = {});

  // Signals a timeline or, if `failure` is not OK, fails it short of `value`. It does not wait for
  // that to take effect, and does nothing once the daemon has gone.
  void Settle(uint64_t timeline, uint64_t value, const absl::Status& failure);
  // Waits until it has.
  void Ping();

  // Fails calls, now and later, and ends the session.
  void Close(const absl::Status& cause);
  absl::Status health() const;

 private:
  absl::Status Send(const local::v1::Request& request, std::span<const int> fds);

  const UniqueFd socket_;
  // Held from a request to its reply.
  std::mutex calling_;
  mutable std::mutex mutex_;
  absl::Status closed_;
};

}  // namespace shunter::client::internal
