#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "clients/cpp/fork.h"
#include "shunter/client.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::client::internal {

// The client's end of the local socket (shunter/local/v1/local.proto). Thread-safe.
class LocalSocket {
 public:
  struct Answer {
    local::v1::Reply reply;
    std::vector<UniqueFd> fds;
  };

  explicit LocalSocket(UniqueFd socket) : socket_(std::move(socket)), unforked_(socket_.get()) {}

  // Fails if the reply does. If patience runs out, the reply is dropped when it comes.
  absl::StatusOr<Answer> Call(const local::v1::Request& request, const Patience& patience,
                              std::span<const int> fds = {});
  // Buffers that dropped replies have brought, for the caller to release.
  std::vector<uint64_t> TakeOrphans();

  // Signals a timeline or, if `failure` is not OK, fails it short of `value`. It does not wait for
  // that to take effect, and does nothing once the daemon has gone.
  void Settle(uint64_t timeline, uint64_t value, const absl::Status& failure);
  // Waits until every Settle so far has.
  absl::Status AwaitSettles(const Patience& patience);

  // Fails later calls.
  void Refuse(const absl::Status& cause);
  // Also fails those in progress, and ends the session.
  void Close(const absl::Status& cause);
  absl::Status health() const;

 private:
  absl::Status Send(const local::v1::Request& request, std::span<const int> fds);
  absl::StatusOr<Answer> Receive(const Patience& patience);

  const UniqueFd socket_;
  // Its closing is how the daemon hears of this process's death, so no child may keep it open.
  const ClosedInChildren unforked_;
  // Held from a request to its reply. It guards the next three.
  std::timed_mutex calling_;
  bool reply_due_ = false;
  // By device, answers to Attach that nobody waited for: the daemon would give no second one.
  std::map<std::string, Answer> unclaimed_;
  // The device, if the reply that is due is one of those.
  std::string attaching_;
  std::atomic<uint64_t> settles_sent_ = 0;
  std::atomic<uint64_t> settles_seen_ = 0;
  mutable std::mutex mutex_;
  std::vector<uint64_t> orphans_;
  absl::Status closed_;
};

}  // namespace shunter::client::internal
