// Functions in clients' processes. HostCall, in local.proto, is the protocol.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "server/worker/doorbells.h"
#include "server/worker/host_job.h"

namespace shunter::worker {

// Waiting for a client takes no thread, so no number of slow ones keeps another waiting. For the
// scheduler thread only.
class Callback : public std::enable_shared_from_this<Callback> {
 public:
  Callback(Background& background, std::shared_ptr<const UniqueFd> socket)
      : background_(background), socket_(std::move(socket)) {}

  int socket() const { return socket_->get(); }

  // Calls take turns. One whose outcome is let go before its turn is skipped.
  Outcome Call(std::shared_ptr<const HostJob> job);
  // The socket may have something to read.
  void Hear();

 private:
  struct Turn {
    std::shared_ptr<const HostJob> job;
    std::weak_ptr<Eventual<void>> outcome;
  };
  enum class Way { kToClient, kFromClient };

  void StartNext();
  absl::Status MakeRoom(uint64_t size);
  // Copies the first turn's tensors, and then calls `then`, now or later.
  void Copy(Way way, std::function<void()> then);
  void Send();
  void Break(const absl::Status& cause);
  void End(const absl::Status& status);

  Background& background_;
  const std::shared_ptr<const UniqueFd> socket_;
  // The first is under way.
  std::deque<Turn> turns_;
  uint64_t number_ = 0;
  // It has been sent, and has no answer yet.
  bool awaited_ = false;
  Background::Timer timer_;
  // Once the two sides may be out of step, every call fails.
  absl::Status broken_;

  // What the client can reach, and its fd until the client has that.
  std::shared_ptr<Mapping> shared_;
  UniqueFd unsent_;
};

// Hears all of a worker's callbacks, and outlives them.
class Callbacks {
 public:
  Callbacks(Background& background, std::function<void()> wake)
      : background_(background), wake_(std::move(wake)) {}

  absl::StatusOr<std::shared_ptr<Callback>> Adopt(std::shared_ptr<const UniqueFd> socket);
  // Returns whether any had something to say. Cheap.
  bool Listen();

 private:
  Background& background_;
  const std::function<void()> wake_;
  // Made for the first.
  std::unique_ptr<Doorbells> doorbells_;
  absl::flat_hash_map<uint64_t, std::weak_ptr<Callback>> all_;
  uint64_t last_key_ = 0;
};

}  // namespace shunter::worker
