// Packet sockets carry what shared memory cannot: fds, and news of a death.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"

namespace shunter::ipc {

inline constexpr size_t kMaxPacketFds = 2;

struct Packet {
  std::string bytes;
  // Fewer than were sent if there were too many, or if this process has too many open.
  std::vector<UniqueFd> fds;
};

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> CreateSocketPair();

// A name is a path or, after "@", in the abstract namespace. A path is replaced, and gets mode
// 0660.
absl::StatusOr<UniqueFd> Listen(const std::string& name);
absl::StatusOr<UniqueFd> Connect(const std::string& name);

// From 1 byte to 64 KiB. It does not block: RESOURCE_EXHAUSTED if the other side has left too much
// unread.
absl::Status SendPacket(int socket, std::string_view bytes, std::span<const int> fds = {});
// UNAVAILABLE if the other side has closed; DEADLINE_EXCEEDED after `timeout`.
absl::StatusOr<Packet> ReceivePacket(int socket, Duration timeout);

// A packet of only fds. Sending waits up to `timeout` for room, and receiving does not wait.
absl::Status SendFds(int socket, std::span<const int> fds, Duration timeout = {});
absl::StatusOr<std::vector<UniqueFd>> ReceiveFds(int socket, size_t count);

// Returns when the other side has closed or shut down its end.
void WaitForHangUp(int socket);

}  // namespace shunter::ipc
