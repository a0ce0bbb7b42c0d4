// A worker's end of its rings, and the scheduler thread's loop.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "absl/status/status.h"
#include "backends/hal/device.h"
#include "proto/ipc/channel.h"
#include "server/worker/client.h"
#include "server/worker/doorbells.h"
#include "server/worker/executor.h"
#include "server/worker/semaphores.h"

namespace shunter::worker {

// Takes requests from the front and steps from clients, and gives them to one executor. A client's
// ring is polled while it is busy, and otherwise left until its doorbell rings.
class Endpoint {
 public:
  // `front` and `socket` lead to the front. The device must wake `front`. `load` is the device's
  // place on the LoadBoard, if it has one.
  Endpoint(hal::Device& device, ipc::Channel& front, int socket,
           std::atomic<uint32_t>* load = nullptr, Executor::Settings settings = {});

  // Does what can be done now, and returns whether there was anything. Fails if the front's ring is
  // corrupt.
  absl::StatusOr<bool> Turn(Time now);

  // Returns only if the device is lost or the ring is corrupt.
  absl::Status Run();

 private:
  struct Attached {
    Attached(uint64_t key, Client client, UniqueFd eventfd)
        : key(key), client(std::move(client)), eventfd(std::move(eventfd)) {}

    const uint64_t key;
    Client client;
    const UniqueFd eventfd;
    bool busy = false;
    Time last_active;
    // How far it had written before the front's ring was last read.
    uint64_t end = 0;
    Time alarm = kNever;
  };

  absl::StatusOr<bool> ReadFront(Time now, bool wholly);
  void Handle(internal::Request request, Time now);
  absl::Status Attach(uint64_t key, const internal::AttachClient& terms);
  absl::Status TieSemaphore(uint64_t id, const internal::TieSemaphore& request);
  // Makes it busy. Null if it has gone.
  Client* Touch(uint64_t key);
  void FlushClients(Time now);
  // Returns false if the client has become busy again.
  bool Park(Attached& attached, Time alarm);
  // Once the device is lost, no failure is answered. The front fails all that work together when it
  // has seen the death, so that nobody hears of one before the buffers are marked.
  bool Withhold(const absl::Status& status);
  void SayLastWords(const absl::Status& health);
  void Reply(uint64_t id, const absl::Status& status, Buffer* buffer = nullptr);
  void ReplyToInvoke(uint64_t id, internal::Execution execution, UniqueFd outputs);
  void ReplyWithFile(uint64_t id, UniqueFd file);
  void ReportTurn(uint64_t id);
  void SayRunning(std::string commands);
  void Send(internal::Reply reply, UniqueFd fd);
  // As many as the socket has room for.
  void SendRepliesWithFds();
  void Rest(Time now, Time active);

  hal::Device& device_;
  ipc::Channel& front_;
  const int socket_;
  Executor executor_;
  Semaphores semaphores_;
  Doorbells doorbells_;
  std::string record_;
  // The front's requests are following each other closely.
  bool streaming_ = false;
  Time last_request_;

  std::deque<std::pair<internal::Reply, UniqueFd>> with_fds_;

  size_t held_completions_ = 0;
  std::map<uint64_t, Attached> clients_;
  std::vector<Attached*> busy_;
  // Clients that are not busy, and when they must be looked at.
  std::set<std::pair<Time, uint64_t>> alarms_;
  uint64_t generation_ = 0;
  uint64_t evictions_ = 0;
  Time now_;
  // The first withheld failure that is of the loss's kind. It may name a command.
  absl::Status loss_;
};

}  // namespace shunter::worker
