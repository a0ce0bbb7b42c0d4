#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "clients/cpp/local_socket.h"
#include "clients/cpp/ring_transport.h"
#include "clients/cpp/timeline_view.h"

namespace shunter::client::internal {

// Whether a daemon at this address could be on this machine, and $SHUNTER_TRANSPORT allows for it.
bool MayBeLocal(const std::string& address);

// What a session has when its daemon is on this machine: the local socket, a view of its timelines,
// and a ring to each device that it uses. Thread-safe.
class LocalLink {
 public:
  // `address` is the gRPC one, and `event` the session's first.
  static absl::StatusOr<std::unique_ptr<LocalLink>> Join(const std::string& address,
                                                         const v1::SessionEvent& event);

  explicit LocalLink(UniqueFd socket) : socket_(std::move(socket)) {}

  LocalSocket& socket() { return socket_; }
  TimelineView& timelines() { return *timelines_; }

  // A worker that has been replaced gets a new one.
  absl::StatusOr<std::shared_ptr<RingTransport>> RingTo(const std::string& device,
                                                        const Patience& patience);
  std::vector<std::shared_ptr<RingTransport>> rings();

  // Fails timelines short of these points, and waits for that to take effect.
  void FailSignals(const ipc::Step::Points& signals, const absl::Status& cause);

  // Without telling the daemon, whose own cancellations would race with `cause`.
  void EndSubmissions(const absl::Status& cause);
  // Also ends every wait, and the session.
  void Close(const absl::Status& cause);

 private:
  LocalSocket socket_;
  std::optional<TimelineView> timelines_;
  // Held while a ring is being made.
  std::timed_mutex attaching_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<RingTransport>> rings_;
};

}  // namespace shunter::client::internal
