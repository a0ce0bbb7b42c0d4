#include "proto/ipc/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/status.h"

namespace shunter::ipc {
namespace {

// A packet's bytes, with room for its fds.
struct Message {
  Message(const char* bytes, size_t size) : part{const_cast<char*>(bytes), size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Message(const Message&) = delete;

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kMaxPacketFds * sizeof(int))> control = {};
  msghdr header = {};
};

int Milliseconds(Duration timeout) {
  return static_cast<int>(
      std::max<int64_t>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count(), 0));
}

bool Poll(int socket, int16_t events, int milliseconds) {
  pollfd entry = {socket, events, 0};
  return TEMP_FAILURE_RETRY(poll(&entry, 1, milliseconds)) > 0;
}

// Makes a socket, and calls bind or connect.
absl::StatusOr<UniqueFd> Open(const std::string& name, const std::string& action,
                              int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (name.empty() || name.size() >= sizeof(address.sun_path)) {
    return SystemError(action, ENAMETOOLONG);
  }
  name.copy(address.sun_path, name.size());
  if (name[0] == '@') address.sun_path[0] = '\0';
  UniqueFd opened(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened.valid() || attach(opened.get(), reinterpret_cast<sockaddr*>(&address),
                                offsetof(sockaddr_un, sun_path) + name.size()) != 0) {
    return SystemError(action, errno);
  }
  return opened;
}

}  // namespace

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> CreateSocketPair() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("cannot create a socket pair", errno);
  }
  return std::pair(UniqueFd(ends[0]), UniqueFd(ends[1]));
}

absl::StatusOr<UniqueFd> Listen(const std::string& name) {
  const std::string action = "cannot listen on " + Quote(name);
  const bool is_path = !name.starts_with('@');
  if (std::error_code ignored; is_path && std::filesystem::is_socket(name, ignored)) {
    unlink(name.c_str());
  }
  ASSIGN_OR_RETURN(UniqueFd listener, Open(name, action, bind));
  if ((is_path && chmod(name.c_str(), 0660) != 0) || listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError(action, errno);
  }
  return listener;
}

absl::StatusOr<UniqueFd> Connect(const std::string& name) {
  return Open(name, "cannot connect to " + Quote(name), connect);
}

absl::Status SendPacket(int socket, std::string_view bytes, std::span<const int> fds) {
  Message message(bytes.data(), bytes.size());
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(fds.size_bytes());
  if (!fds.empty()) std::memcpy(CMSG_DATA(control), fds.data(), fds.size_bytes());
  message.header.msg_controllen = fds.empty() ? 0 : CMSG_SPACE(fds.size_bytes());
  if (sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0) return absl::OkStatus();
  if (errno == EAGAIN) return absl::ResourceExhaustedError("too much is waiting to be read");
  if (errno == EPIPE || errno == ECONNRESET) return absl::UnavailableError("its process has gone");
  return SystemError("cannot write to a socket", errno);
}

absl::StatusOr<Packet> ReceivePacket(int socket, Duration timeout) {
  if (!Poll(socket, POLLIN, Milliseconds(timeout))) {
    return absl::DeadlineExceededError("no answer in time");
  }
  std::array<char, 65536> bytes;
  Message message(bytes.data(), bytes.size());
  constexpr int kFlags = MSG_CMSG_CLOEXEC | MSG_DONTWAIT;
  ssize_t size = recvmsg(socket, &message.header, kFlags);
  // A peer that closes with packets unread causes this once, ahead of what it had sent.
  if (size < 0 && errno == ECONNRESET) size = recvmsg(socket, &message.header, kFlags);
  Packet packet;
  const cmsghdr* control = size >= 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    for (size_t offset = 0; CMSG_LEN(offset) < control->cmsg_len; offset += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(control) + offset, sizeof(fd));
      packet.fds.emplace_back(fd);
      // Closing a socket that lingers would block.
      const linger none = {};
      setsockopt(fd, SOL_SOCKET, SO_LINGER, &none, sizeof(none));
    }
  }
  if (size <= 0) return absl::UnavailableError("the other side has closed");
  packet.bytes.assign(bytes.data(), size);
  return packet;
}

absl::Status SendFds(int socket, std::span<const int> fds, Duration timeout) {
  const absl::Status status = SendPacket(socket, "f", fds);
  if (!absl::IsResourceExhausted(status) || !Poll(socket, POLLOUT, Milliseconds(timeout)))
    return status;
  return SendPacket(socket, "f", fds);
}

absl::StatusOr<std::vector<UniqueFd>> ReceiveFds(int socket, size_t count) {
  ASSIGN_OR_RETURN(Packet packet, ReceivePacket(socket, {}));
  if (packet.fds.size() == count) return std::move(packet.fds);
  return absl::ResourceExhaustedError("an fd did not arrive; too many files may be open");
}

void WaitForHangUp(int socket) { Poll(socket, POLLRDHUP, -1); }

}  // namespace shunter::ipc
