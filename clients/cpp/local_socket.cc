#include "clients/cpp/local_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/status.h"
#include "clients/cpp/patience.h"
#include "proto/ipc/socket.h"
#include "proto/ipc/status_message.h"

namespace shunter::client::internal {

absl::StatusOr<LocalSocket::Answer> LocalSocket::Call(const local::v1::Request& request,
                                                      const Patience& patience,
                                                      std::span<const int> fds) {
  RETURN_IF_ERROR(health());
  ASSIGN_OR_RETURN(const TimedLock lock, LockPatiently(calling_, patience));
  if (reply_due_) {
    ASSIGN_OR_RETURN(Answer late, Receive(patience));
    const std::lock_guard adopting(mutex_);
    if (late.reply.buffer() != 0) orphans_.push_back(late.reply.buffer());
    if (!attaching_.empty() && !late.fds.empty()) unclaimed_[attaching_] = std::move(late);
  }
  if (auto kept = unclaimed_.extract(request.attach())) return std::move(kept.mapped());
  RETURN_IF_ERROR(Send(request, fds));
  reply_due_ = true;
  attaching_ = request.attach();
  ASSIGN_OR_RETURN(Answer answer, Receive(patience));
  RETURN_IF_ERROR(ipc::FromMessage(answer.reply.status()));
  return answer;
}

// If the daemon falls silent, gRPC's pings end the session, and that closes this socket.
absl::StatusOr<LocalSocket::Answer> LocalSocket::Receive(const Patience& patience) {
  absl::StatusOr<ipc::Packet> packet;
  RETURN_IF_ERROR(WaitPatiently(patience, "; the daemon has not answered", [&](Time deadline) {
    packet = ipc::ReceivePacket(socket_.get(), deadline - Clock::now());
    return !absl::IsDeadlineExceeded(packet.status());
  }));
  reply_due_ = false;
  Answer answer;
  if (!packet.ok() || !answer.reply.ParseFromString(packet->bytes)) {
    Close(absl::UnavailableError("no daemon answers on the local socket"));
    return health();
  }
  answer.fds = std::move(packet->fds);
  return answer;
}

std::vector<uint64_t> LocalSocket::TakeOrphans() {
  const std::lock_guard lock(mutex_);
  return std::exchange(orphans_, {});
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
  ++settles_sent_;
}

absl::Status LocalSocket::AwaitSettles(const Patience& patience) {
  const uint64_t sent = settles_sent_;
  if (settles_seen_ >= sent) return absl::OkStatus();
  local::v1::Request request;
  request.set_ping(true);
  RETURN_IF_ERROR(Call(request, patience).status());
  settles_seen_ = sent;
  return absl::OkStatus();
}

void LocalSocket::Refuse(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  closed_.Update(cause);
}

void LocalSocket::Close(const absl::Status& cause) {
  Refuse(cause);
  shutdown(socket_.get(), SHUT_RDWR);
}

absl::Status LocalSocket::health() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

}  // namespace shunter::client::internal
