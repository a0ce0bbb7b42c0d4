#pragma once

#include <filesystem>
#include <functional>
#include <thread>

#include "absl/status/status.h"
#include "base/file.h"

namespace shunter::api {

// Accepts connections on a Unix stream socket until it is destroyed, and then removes the socket.
// gRPC could listen for itself, but would not say who has connected.
class UnixListener {
 public:
  ~UnixListener();

  // `path` has passed CheckSocketPath. `accepted` gets each socket, which does not block.
  absl::Status Start(const std::filesystem::path& path, mode_t mode,
                     std::function<void(UniqueFd)> accepted);

 private:
  std::filesystem::path path_;
  UniqueFd listener_;
  std::jthread thread_;
};

}  // namespace shunter::api
