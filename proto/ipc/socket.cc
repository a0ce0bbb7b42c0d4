#include "proto/ipc/socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/status.h"

namespace shunter::ipc {
namespace {

// One byte, with room for one fd.
struct FdMessage {
  FdMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  FdMessage(const FdMessage&) = delete;

  char byte = 0;
  iovec part = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {};
};

bool Poll(int socket, int16_t events, int milliseconds) {
  pollfd entry = {socket, events, 0};
  int ready = 0;
  do {
    ready = poll(&entry, 1, milliseconds);
  } while (ready < 0 && errno == EINTR);
  return ready > 0;
}

}  // namespace

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> CreateSocketPair() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("cannot create a socket pair", errno);
  }
  return std::pair(UniqueFd(ends[0]), UniqueFd(ends[1]));
}

absl::Status SendFd(int socket, int fd) {
  FdMessage message;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(fd));
  std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
  if (sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) == 1) return absl::OkStatus();
  if (errno == EAGAIN) return absl::ResourceExhaustedError("too many fds are waiting to be read");
  if (errno == EPIPE || errno == ECONNRESET) return absl::UnavailableError("its process has gone");
  return SystemError("cannot pass an fd", errno);
}

absl::StatusOr<UniqueFd> ReceiveFd(int socket) {
  FdMessage message;
  if (recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) < 0) {
    return SystemError("cannot receive an fd", errno);
  }
  const cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  if (control == nullptr || control->cmsg_type != SCM_RIGHTS) {
    return absl::ResourceExhaustedError("an fd did not arrive; too many files may be open");
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
  return UniqueFd(fd);
}

absl::Status SendPacket(int socket, std::string_view packet) {
  if (send(socket, packet.data(), packet.size(), MSG_NOSIGNAL) < 0) {
    return SystemError("cannot write to a socket", errno);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReceivePacket(int socket, Duration timeout) {
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  if (!Poll(socket, POLLIN, static_cast<int>(milliseconds))) {
    return absl::DeadlineExceededError("no answer in time");
  }
  std::string packet(65536, '\0');
  const ssize_t size = recv(socket, packet.data(), packet.size(), 0);
  if (size <= 0) return absl::UnavailableError("the other side has closed");
  packet.resize(size);
  return packet;
}

void WaitForHangUp(int socket) { Poll(socket, POLLRDHUP, -1); }

}  // namespace shunter::ipc
