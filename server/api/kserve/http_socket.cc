#include "server/api/kserve/http_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "server/api/kserve/limits.h"

namespace shunter::api::kserve {
namespace {

constexpr size_t kLargestHeldOutput = 32 << 10;
constexpr std::chrono::seconds kLingerTime{5};

}  // namespace

bool HttpSocket::StartTls() {
  if (files_ != nullptr) tls_ = TlsStream::Accept(*files_, fd());
  return files_ == nullptr || tls_ != nullptr;
}

void HttpSocket::FinishTls() {
  if (tls_) std::exchange(tls_, nullptr)->Finish();
}

std::vector<std::string> HttpSocket::PeerNames() const {
  return tls_ ? tls_->PeerNames() : std::vector<std::string>();
}

bool HttpSocket::AwaitRequest() {
  if (!unread_.empty()) return true;
  const Time now = Clock::now();
  idle_since_ = now;
  // It is idle during a handshake too, so that one which stalls can make way.
  const bool filled = (tls_ || Wait(POLLIN, now + kHttpIdleTime)) && Fill(now + kHttpIdleTime);
  return idle_since_.exchange(kNever) != kNever && filled;
}

void HttpSocket::LimitReads(uint64_t bytes, Time deadline) {
  allowance_ = bytes;
  deadline_ = deadline;
}

ssize_t HttpSocket::Read(char* bytes, size_t size) {
  if (allowance_ == 0) return -1;
  if (unread_.empty() && !(Flush() && Fill(std::min(deadline_, Clock::now() + kHttpStallTime)))) {
    return -1;
  }
  const size_t count = unread_.copy(bytes, std::min<uint64_t>(size, allowance_));
  unread_.remove_prefix(count);
  allowance_ -= count;
  return static_cast<ssize_t>(count);
}

bool HttpSocket::Write(std::string_view bytes) {
  if (output_.size() + bytes.size() > kLargestHeldOutput) return Flush() && Send(bytes);
  output_.append(bytes);
  return !broken_;
}

bool HttpSocket::Flush() {
  const bool sent = Send(output_);
  output_.clear();
  return sent;
}

bool HttpSocket::Abandoned() const {
  pollfd watched = {fd(), POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

void HttpSocket::Close() {
  FinishTls();
  StopWriting();
  const Time deadline = Clock::now() + kLingerTime;
  while (Clock::now() < deadline && Fill(deadline)) {
  }
}

bool HttpSocket::EndIfIdle() {
  if (idle_since_.exchange(kNever) == kNever) return false;
  StopReading();
  return true;
}

void HttpSocket::StopReading() { shutdown(fd(), SHUT_RD); }

void HttpSocket::StopWriting() { shutdown(fd(), SHUT_WR); }

bool HttpSocket::Wait(int16_t events, Time deadline) const {
  pollfd watched = {fd(), events};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (left.count() <= 0) return false;
    const int ready = poll(&watched, 1, static_cast<int>(left.count()));
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

bool HttpSocket::Fill(Time deadline) {
  while (true) {
    int16_t wanted = POLLIN;
    const ssize_t count =
        tls_ ? tls_->Read(input_, wanted) : recv(fd(), input_.data(), input_.size(), 0);
    if (count >= 0) {
      unread_ = {input_.data(), static_cast<size_t>(count)};
      return count > 0;
    }
    if (errno != EINTR && (errno != EAGAIN || !Wait(wanted, deadline))) return false;
  }
}

bool HttpSocket::Send(std::string_view bytes) {
  while (!bytes.empty() && !broken_) {
    int16_t wanted = POLLOUT;
    const ssize_t count =
        tls_ ? tls_->Write(bytes, wanted) : send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      broken_ = errno != EAGAIN || !Wait(wanted, Clock::now() + kHttpStallTime);
    }
  }
  return !broken_;
}

}  // namespace shunter::api::kserve
