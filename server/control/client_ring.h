#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/ipc/channel.h"
#include "server/control/session.h"

namespace shunter::control {

// The front's part in a ring between a client and a worker: it sets the ring up, takes in the
// worker's reports (see Report, in worker.proto), and tells the client when the ring has closed.
class ClientRing {
 public:
  // Gives the client's fds: the Rings, and the eventfd.
  static absl::StatusOr<std::vector<UniqueFd>> Attach(const std::shared_ptr<Session>& session,
                                                      Services services, std::string_view device);

  ClientRing(std::shared_ptr<Session> session, Services services, Session::Ring ring,
             ipc::Channel channel)
      : session_(std::move(session)),
        services_(services),
        ring_(std::move(ring)),
        channel_(std::move(channel)) {}

 private:
  // Signals that the worker has announced and not yet settled.
  struct Owed {
    std::shared_ptr<SharedTimeline> timeline;
    size_t count = 0;
  };

  // Both run as the worker's replies are delivered, so one at a time.
  void Take(internal::Report& report);
  void Close(const absl::Status& cause);

  void Take(const internal::Report::Signal& signal);
  void CountUnfinished(uint64_t count);

  const std::shared_ptr<Session> session_;
  const Services services_;
  const Session::Ring ring_;
  ipc::Channel channel_;
  // By handle.
  absl::flat_hash_map<uint64_t, Owed> owed_;
  uint64_t unfinished_ = 0;
};

}  // namespace shunter::control
