#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "base/clock.h"
#include "base/file.h"
#include "proto/ipc/channel.h"
#include "server/control/flights.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::control {

// Called exactly once. It may run on a worker's reading thread, so it must not block.
using Done = std::function<void(const absl::Status&)>;

// The front's connection to one worker process. A replacement process gets a new Worker, so
// whatever holds this one can tell that it is lost. Thread-safe.
class Worker {
 public:
  // Sees each message about a request, and any fd that came with it, before its Done is called.
  using Inspect = std::function<void(internal::Reply&, UniqueFd)>;

  Worker(std::string device, ipc::Channel channel, UniqueFd socket);

  const std::string& device() const { return device_; }
  int socket() const { return socket_.get(); }

  // Why it has closed, or OK.
  absl::Status health() const;
  size_t unanswered() const;
  // The keys of the modules that it has been sent and has not answered for.
  std::vector<uint64_t> ListLoading() const;

  uint64_t NewId() { return ++last_id_; }

  // For a request with no reply. It does nothing once the worker has closed.
  void Send(const internal::Request& request);

  // Sends a request whose id came from NewId, with any `fds`. If this returns OK, `done`
  // gets the reply or the cause of closing. It is never called from within this call.
  absl::Status Call(const internal::Request& request, Done done, std::span<const int> fds = {},
                    Inspect inspect = nullptr);

  void Cancel(uint64_t id);

  // Delivers replies until Close, on the thread that calls it. `lost` is called, from any thread,
  // if the worker says that it has lost its device and is about to exit.
  void Read(Done lost = nullptr);

  // Once the process has gone: " while running" and the command that a debug mode last announced,
  // or nothing.
  std::string DescribeLastCommand();
  // Likewise: whether it said so.
  bool HasLostDevice();

  // Fails all later calls with `cause`, and unanswered ones too unless the worker gave its own.
  void Close(absl::Status cause, const Flight& culprit = {});
  // The submission that is thought to have killed it. It has no id if there is none.
  Flight culprit() const;

  // Calls `send`, then delivers replies on this thread until `finished` or for `patience`. For a
  // reply that is microseconds away this saves waking the reading thread.
  void Watch(const std::function<void()>& send, const std::atomic<bool>& finished,
             Duration patience);

  // What clients' buffers and states take on the device.
  std::atomic<uint64_t> buffer_bytes = 0;
  // The sizes of the modules that it has.
  std::atomic<uint64_t> module_bytes = 0;
  // Clients' rings, each of which is an unanswered request, and the work that has come by them.
  std::atomic<int64_t> rings = 0;
  std::atomic<uint64_t> ring_submissions = 0;
  // Unanswered requests for its Activity.
  std::atomic<int64_t> inquiries = 0;

 private:
  void SendLocked(const std::string& record);
  void DeliverReplies();
  void Deliver(internal::Reply& reply);
  std::string WhileRunning() const;

  const std::string device_;
  ipc::Channel channel_;
  const UniqueFd socket_;
  std::atomic<uint64_t> last_id_ = 0;
  std::atomic<bool> watched_ = false;

  // Guards the channel's sending side too.
  mutable std::mutex mutex_;
  absl::Status closed_;
  Flight culprit_;
  absl::flat_hash_map<uint64_t, std::pair<Done, Inspect>> callbacks_;
  // Modules' keys, by request.
  absl::flat_hash_map<uint64_t, uint64_t> loading_;

  // Held while replies are delivered, so that they keep their order.
  std::mutex delivery_mutex_;
  std::string record_;
  bool corrupt_ = false;
  Done lost_;
  absl::Status last_words_;
  std::string running_;
};

}  // namespace shunter::control
