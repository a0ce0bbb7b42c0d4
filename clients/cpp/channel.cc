#include "clients/cpp/channel.h"

#include <grpcpp/support/channel_arguments.h>
#include <sys/un.h>

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "clients/cpp/credentials.h"

namespace shunter::client::internal {
namespace {

using std::chrono::system_clock;

// gRPC reads its target as a URI, where "%", "?" and "#" have meanings of their own.
std::string EscapeForUri(std::string_view text) {
  std::string escaped;
  for (const unsigned char c : text) {
    if (absl::ascii_isalnum(c) || c == '.') {
      escaped += static_cast<char>(c);
    } else {
      absl::StrAppendFormat(&escaped, "%%%02X", c);
    }
  }
  return escaped;
}

absl::StatusOr<std::string> TargetFor(const std::string& address) {
  constexpr std::string_view kUnix = "unix:";
  if (address.starts_with(kUnix)) {
    const std::string path = address.substr(kUnix.size());
    constexpr size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
    if (path.empty() || path.size() > kLongest || path.find(',') != std::string::npos) {
      return absl::InvalidArgumentError(absl::StrCat("socket path ", Quote(path), " must be 1 to ",
                                                     kLongest, " bytes with no comma"));
    }
    return "unix:" + EscapeForUri(path);
  }
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string::npos || colon == 0 || address.find('/') != std::string::npos ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port == 0 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(
        "address ", Quote(address), " is neither HOST:PORT (port 1 to 65535) nor unix:PATH"));
  }
  return "dns:///" + EscapeForUri(address);
}

}  // namespace

absl::Status ClosedError() { return absl::FailedPreconditionError("the client was closed"); }

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenGrpcChannel(const std::string& address,
                                                               const Credentials& credentials) {
  ASSIGN_OR_RETURN(const std::string target, TargetFor(address));
  grpc::ChannelArguments arguments;
  arguments.SetMaxSendMessageSize(kMaxMessageBytes);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Work is not idempotent, and the retry filter keeps a copy of every message.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A daemon that vanishes without closing its socket fails its calls within 40 s.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return CreateChannel(address, target, arguments, credentials);
}

Channel::Channel(std::shared_ptr<grpc::Channel> channel, std::string address)
    : channel_(std::move(channel)), address_(std::move(address)), stub_(channel_) {}

absl::Status Channel::Translate(const grpc::Status& status) {
  if (status.ok()) return absl::OkStatus();
  if (closed()) return ClosedError();
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  if (absl::IsUnavailable(result) && channel_->GetState(false) != GRPC_CHANNEL_READY) {
    return WithContext(result, "no daemon answers at " + Quote(address_) +
                                   " (is shunterd running, and do both sides agree on TLS?)");
  }
  return result;
}

void Channel::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (grpc::ClientContext* call : calls_) call->TryCancel();
}

bool Channel::closed() {
  const std::lock_guard lock(mutex_);
  return closed_;
}

Rpc::Rpc(Channel& channel, const Patience& patience)
    : channel_(channel),
      interrupted_(patience.interrupted),
      next_question_(Clock::now() + kInterruptInterval) {
  if (patience.timeout) context_.set_deadline(system_clock::now() + Bounded(*patience.timeout));

  // A channel that is backing off fails calls without trying, though the daemon may be back.
  if (grpc::Channel& raw = *channel.channel_;
      raw.GetState(false) == GRPC_CHANNEL_TRANSIENT_FAILURE) {
    grpc::experimental::ChannelResetConnectionBackoff(&raw);
    raw.WaitForConnected(system_clock::now() + std::chrono::milliseconds(200));
  }

  const std::lock_guard lock(channel.mutex_);
  channel.calls_.insert(&context_);
  if (channel.closed_) context_.TryCancel();
}

Rpc::~Rpc() {
  const std::lock_guard lock(channel_.mutex_);
  channel_.calls_.erase(&context_);
}

absl::Status Rpc::Conclude(const grpc::Status& status) {
  // This is gRPC's own answer to a call that arrives as its server closes.
  const bool turned_away = !gave_up_ && status.error_code() == grpc::StatusCode::CANCELLED &&
                           status.error_message() == "CANCELLED";
  if (!turned_away) return channel_.Translate(status);
  return channel_.Translate({grpc::StatusCode::UNAVAILABLE, "the daemon is shutting down"});
}

bool Rpc::Await() {
  void* tag = nullptr;
  bool ok = false;
  while (interrupted_) {
    if (const Time now = Clock::now(); now >= next_question_) {
      next_question_ = now + kInterruptInterval;
      if (interrupted_()) {
        interrupted_ = nullptr;
        gave_up_ = true;
        context_.TryCancel();
        break;
      }
    }
    if (queue_.AsyncNext(&tag, &ok, system_clock::now() + kInterruptInterval) ==
        grpc::CompletionQueue::GOT_EVENT) {
      return ok;
    }
  }
  return queue_.Next(&tag, &ok) && ok;
}

}  // namespace shunter::client::internal
