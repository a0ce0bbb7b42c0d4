#include "server/api/unix_listener.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "base/status.h"

namespace shunter::api {

UnixListener::~UnixListener() {
  if (!path_.empty()) unlink(path_.c_str());
  thread_.request_stop();
  if (listener_.valid()) shutdown(listener_.get(), SHUT_RDWR);
}

absl::Status UnixListener::Start(const std::filesystem::path& path, mode_t mode,
                                 std::function<void(UniqueFd)> accepted) {
  const std::string action = "cannot listen on " + Quote(path.native());
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.native().copy(address.sun_path, sizeof(address.sun_path) - 1);
  if (std::error_code ignored; std::filesystem::is_socket(path, ignored)) unlink(path.c_str());
  listener_ = UniqueFd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener_.valid() ||
      bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) {
    return SystemError(action, errno);
  }
  path_ = path;
  if (chmod(path.c_str(), mode) != 0 || listen(listener_.get(), SOMAXCONN) != 0) {
    return SystemError(action, errno);
  }
  thread_ = std::jthread([this, accepted = std::move(accepted)](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      UniqueFd next(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (next.valid()) {
        accepted(std::move(next));
      } else if (!stop.stop_requested()) {
        // Most likely there are no fds left, and trying again at once would spin.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  });
  return absl::OkStatus();
}

}  // namespace shunter::api
