// The socket beside a ring. It carries what shared memory cannot: fds, and news of a death.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"

namespace shunter::ipc {

absl::StatusOr<std::pair<UniqueFd, UniqueFd>> CreateSocketPair();

// Neither blocks. RESOURCE_EXHAUSTED if the other side has left too much unread.
absl::Status SendFd(int socket, int fd);
absl::StatusOr<UniqueFd> ReceiveFd(int socket);

// From 1 byte to 64 KiB.
absl::Status SendPacket(int socket, std::string_view packet);
// UNAVAILABLE if the other side has closed; DEADLINE_EXCEEDED after `timeout`.
absl::StatusOr<std::string> ReceivePacket(int socket, Duration timeout);

// Returns when the other side has closed or shut down its end.
void WaitForHangUp(int socket);

}  // namespace shunter::ipc
