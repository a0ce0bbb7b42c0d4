// Checks on where the daemon is told to listen.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace shunter::api {

struct Address {
  // Parses "HOST:PORT" or "[IPV6]:PORT". Port 0 means any.
  static absl::StatusOr<Address> Parse(const std::string& text);

  // Whether it can be listened on just now.
  absl::Status CheckFree() const;
  std::string ToString() const;

  // With no brackets.
  std::string host;
  int port = 0;
  // Whether only this machine can reach it.
  bool loopback = false;
};

absl::Status CheckSocketLength(const std::filesystem::path& path);
// OK if a Unix socket can be made at `path`: nothing is there, or only a dead daemon's socket.
absl::Status CheckSocketPath(const std::filesystem::path& path);

}  // namespace shunter::api
