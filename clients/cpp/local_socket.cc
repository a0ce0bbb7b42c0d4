#include "clients/cpp/local_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/status.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"

namespace shunter::client::internal {
namespace {

// Pinning imported memory is the slowest request.
constexpr Duration kPatience = std::chrono::minutes(5);

}  // namespace

absl::StatusOr<LocalSocket::Answer> LocalSocket::Call(const local::v1::Request& request,
                                                      std::span<const int> fds) {
  const std::lock_guard lock(calling_);
  RETURN_IF_ERROR(Send(request, fds));
  absl::StatusOr<ipc::Packet> packet = ipc::ReceivePacket(socket_.get(), kPatience);
  Answer answer;
  if (!packet.ok() || !answer.reply.ParseFromString(packet->bytes)) {
    Close(absl::UnavailableError("no daemon answers on the local socket"));
    return health();
  }
  RETURN_IF_ERROR(ipc::FromMessage(answer.reply.status()));
  answer.fds = std::move(packet->fds);
  return answer;
}

absl::Status LocalSocket::Send(const local::v1::Request& request, std::span<const int> fds) {
  const std::string bytes = request.SerializeAsString();
  while (true) {
    RETURN_IF_ERROR(health());
    const absl::Status status = ipc::SendPacket(socket_.get(), bytes, fds);
    if (absl::IsUnavailable(status))
      Close(absl::UnavailableError("no daemon answers on the local socket"));
    if (!absl::IsResourceExhausted(status)) return absl::IsUnavailable(status) ? health() : status;
    pollfd writable = {socket_.get(), POLLOUT, 0};
    poll(&writable, 1, 50);
  }
}

void LocalSocket::Settle(uint64_t timeline, uint64_t value, const absl::Status& failure) {
  local::v1::Request request;
  local::v1::SettleTimeline& settle = *request.mutable_settle_timeline();
  settle.mutable_point()->set_timeline(timeline);
  settle.mutable_point()->set_value(value);
  if (!failure.ok()) ipc::ToMessage(failure, *settle.mutable_failure());
  Send(request, {}).IgnoreError();
}

void LocalSocket::Ping() {
  local::v1::Request request;
  request.set_ping(true);
  Call(request).IgnoreError();
}

void LocalSocket::Close(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  closed_.Update(cause);
  shutdown(socket_.get(), SHUT_RDWR);
}

absl::Status LocalSocket::health() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

}  // namespace shunter::client::internal
