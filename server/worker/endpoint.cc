#include "server/worker/endpoint.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"
#include "server/worker/executor.h"

namespace shunter::worker {
namespace {

using std::chrono_literals::operator""us;

// Waking a sleeping thread costs tens of microseconds, so the loop spins while requests follow each
// other this closely. Spinning through a whole gRPC round trip slows gRPC's threads by more.
constexpr Duration kSpinWhenIdle = 40us;
// A GPU wakes nobody. Work that has run longer than this is polled between naps, which then add
// little to it.
constexpr Duration kSpinOnDevice = 20'000us;
constexpr Duration kNap = 200us;
// Requests handled before the device is looked at again.
constexpr int kRequestsPerStep = 64;

class Endpoint {
 public:
  Endpoint(hal::Device& device, ipc::Channel& channel, int socket)
      : device_(device),
        channel_(channel),
        executor_(device,
                  {.reply = [this](uint64_t id, const absl::Status& status) { Reply(id, status); },
                   .take_fd = [socket] { return ipc::ReceiveFd(socket); },
                   .wake = [&channel] { channel.Wake(); }}) {}

  // Returns only when it cannot go on.
  absl::Status Run() {
    Time active = Clock::now();
    while (true) {
      const Time now = Clock::now();
      ASSIGN_OR_RETURN(const bool received, Receive(now));
      if (received) streaming_ = now - active < kSpinWhenIdle;
      if (executor_.Step(now) || received) {
        active = now;
        continue;
      }
      // Checked only when quiet, so that the work which a loss has failed is answered first.
      RETURN_IF_ERROR(device_.health());
      Rest(now, active);
    }
  }

 private:
  absl::StatusOr<bool> Receive(Time now) {
    int count = 0;
    for (; count < kRequestsPerStep; ++count) {
      ASSIGN_OR_RETURN(const bool received, channel_.Receive(record_));
      if (!received) break;
      internal::Request request;
      if (!request.ParseFromString(record_)) return absl::DataLossError("a request is malformed");
      executor_.Handle(std::move(request), now);
    }
    return count > 0;
  }

  void Reply(uint64_t id, const absl::Status& status) {
    internal::Reply reply;
    reply.set_id(id);
    if (!status.ok()) ipc::ToMessage(status, *reply.mutable_status());
    channel_.Send(reply.SerializeAsString());
  }

  void Rest(Time now, Time active) {
    Time deadline = executor_.next_deadline();
    if (!channel_.Flush()) deadline = std::min(deadline, now + kNap);
    if (executor_.device_busy() && !device_.info().capabilities.wakes) {
      deadline = std::min(deadline, now < active + kSpinOnDevice ? now + 1us : now + kNap);
      channel_.Sleep(active + kSpinOnDevice, deadline);
    } else {
      channel_.Sleep(streaming_ ? active + kSpinWhenIdle : now, deadline);
    }
  }

  hal::Device& device_;
  ipc::Channel& channel_;
  Executor executor_;
  std::string record_;
  bool streaming_ = false;
};

}  // namespace

void Serve(hal::Device& device, ipc::Channel& channel, int socket) {
  Endpoint endpoint(device, channel, socket);
  log::Error("stopping: " + endpoint.Run().ToString());
  std::_Exit(EXIT_FAILURE);
}

}  // namespace shunter::worker
