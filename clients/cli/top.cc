#include "clients/cli/top.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/status.h"
#include "clients/cli/top_screen.h"

namespace shunter::cli {
namespace {

// A signal's handler has nowhere else to write.
volatile std::sig_atomic_t leaving_top = 0;

// Has the terminal's second screen, and its keys one at a time, while it lasts.
class Terminal {
 public:
  Terminal() {
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
      std::signal(number, [](int) { leaving_top = 1; });
    }
    if (termios modes = {}; tcgetattr(STDIN_FILENO, &modes) == 0) {
      saved_ = modes;
      modes.c_lflag &= ~(ICANON | ECHO);
      // Or the shell would get the terminal in this state.
      modes.c_cc[VSUSP] = _POSIX_VDISABLE;
      tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    }
    std::cout << "\033[?1049h\033[?25l";
  }

  ~Terminal() {
    std::cout << "\033[?25h\033[?1049l" << std::flush;
    if (saved_) tcsetattr(STDIN_FILENO, TCSANOW, &*saved_);
  }

  static Screen Measure() {
    const char* plain = std::getenv("NO_COLOR");
    Screen screen = {.columns = 80, .lines = 24, .colour = plain == nullptr || *plain == '\0'};
    if (winsize size = {}; ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col != 0) {
      screen.columns = size.ws_col;
      screen.lines = size.ws_row;
    }
    return screen;
  }

  static void Show(const std::vector<std::string>& lines) {
    std::cout << "\033[H\033[K" << absl::StrJoin(lines, "\n\033[K") << "\033[J" << std::flush;
  }

  // Returns at `until`, or once it is time to leave.
  void Wait(Time until) const {
    constexpr int kMillisecondsBetweenLooks = 50;
    while (leaving_top == 0 && Clock::now() < until) {
      pollfd keys = {.fd = saved_ ? STDIN_FILENO : -1, .events = POLLIN};
      if (poll(&keys, 1, kMillisecondsBetweenLooks) <= 0) continue;
      char key = 0;
      if (read(STDIN_FILENO, &key, 1) <= 0 || key == 'q') leaving_top = 1;
    }
  }

 private:
  std::optional<termios> saved_;
};

}  // namespace

absl::Status Top(const client::Client& client, const TopOptions& options) {
  if (!(options.interval_seconds >= 0.25 && options.interval_seconds <= 3600)) {
    return absl::InvalidArgumentError("--interval takes from 0.25 to 3600 seconds");
  }
  const auto interval =
      std::chrono::duration_cast<Duration>(std::chrono::duration<double>(options.interval_seconds));
  const client::Patience patience = {std::chrono::seconds(10), [] { return leaving_top != 0; }};
  ASSIGN_OR_RETURN(std::string before, client.GetOverview(patience));
  if (options.json) {
    std::cout << before << '\n';
    return absl::OkStatus();
  }
  if (options.once || isatty(STDOUT_FILENO) == 0) {
    std::this_thread::sleep_for(interval);
    ASSIGN_OR_RETURN(const std::string now, client.GetOverview(patience));
    ASSIGN_OR_RETURN(const std::vector<std::string> lines, DrawTop(before, now, {}));
    std::cout << absl::StrJoin(lines, "\n") << '\n';
    return absl::OkStatus();
  }

  const Terminal terminal;
  for (absl::StatusOr<std::string> now = before; leaving_top == 0;
       now = client.GetOverview(patience)) {
    const Screen screen = Terminal::Measure();
    if (now.ok()) {
      ASSIGN_OR_RETURN(const std::vector<std::string> lines, DrawTop(before, *now, screen));
      Terminal::Show(lines);
      before = *std::move(now);
    } else {
      Terminal::Show({"No answer; still trying.", Printable(now.status().ToString())});
    }
    terminal.Wait(Clock::now() + interval);
  }
  return absl::OkStatus();
}

}  // namespace shunter::cli
