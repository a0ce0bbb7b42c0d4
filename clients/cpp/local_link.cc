#include "clients/cpp/local_link.h"

#include <cstdlib>

#include "base/status.h"
#include "clients/cpp/patience.h"
#include "proto/ipc/socket.h"

namespace shunter::client::internal {
namespace {

constexpr std::string_view kUnix = "unix:";

absl::Status CheckFds(const LocalSocket::Answer& answer, size_t count) {
  if (answer.fds.size() == count) return absl::OkStatus();
  return absl::ResourceExhaustedError("an fd did not arrive; too many files may be open");
}

}  // namespace

bool MayBeLocal(const std::string& address) {
  const char* transport = std::getenv("SHUNTER_TRANSPORT");
  if (transport != nullptr && std::string_view(transport) == "grpc") return false;
  return address.starts_with(kUnix) || address.starts_with("127.") ||
         address.starts_with("localhost:") || address.starts_with("[::1]:");
}

absl::StatusOr<std::unique_ptr<LocalLink>> LocalLink::Join(const std::string& address,
                                                           const v1::SessionEvent& event) {
  absl::StatusOr<UniqueFd> socket = absl::UnimplementedError("the daemon has no local socket");
  if (address.starts_with(kUnix)) {
    // "./" keeps a relative path from being taken for an abstract name.
    const std::string path = address.substr(kUnix.size()) + ".local";
    socket = ipc::Connect(path.starts_with('@') ? "./" + path : path);
  }
  if (!socket.ok() && event.local_socket().starts_with('@')) {
    socket = ipc::Connect(event.local_socket());
  }
  RETURN_IF_ERROR(socket.status());
  auto link = std::make_unique<LocalLink>(*std::move(socket));

  local::v1::Request request;
  request.mutable_join()->set_session(event.session());
  request.mutable_join()->set_abi_version(ipc::kAbiVersion);
  ASSIGN_OR_RETURN(const LocalSocket::Answer answer,
                   link->socket_.Call(request, {std::chrono::seconds(30)}));
  RETURN_IF_ERROR(CheckFds(answer, 1));
  ASSIGN_OR_RETURN(Mapping page, Mapping::Shared(answer.fds[0].get(), sizeof(ipc::TimelinePage),
                                                 Mapping::Access::kRead));
  link->timelines_.emplace(link->socket_, std::move(page));
  return link;
}

absl::StatusOr<std::shared_ptr<RingTransport>> LocalLink::RingTo(const std::string& device,
                                                                 const Patience& patience) {
  const auto find = [&]() -> std::shared_ptr<RingTransport> {
    const std::lock_guard lock(mutex_);
    const auto found = rings_.find(device);
    return found != rings_.end() && !found->second->closed() ? found->second : nullptr;
  };
  if (auto ring = find()) return ring;
  ASSIGN_OR_RETURN(const TimedLock attaching, LockPatiently(attaching_, patience));
  if (auto ring = find()) return ring;

  local::v1::Request request;
  request.set_attach(device);
  ASSIGN_OR_RETURN(LocalSocket::Answer answer, socket_.Call(request, patience));
  RETURN_IF_ERROR(CheckFds(answer, 2));
  ASSIGN_OR_RETURN(ipc::Channel channel,
                   ipc::Channel::Open(answer.fds[0].get(), ipc::Channel::Side::kCaller,
                                      std::move(answer.fds[1])));
  auto ring = std::make_shared<RingTransport>(std::move(channel), device.starts_with("cpu"),
                                              std::bind_front(&LocalLink::FailSignals, this));
  std::unique_lock lock(mutex_);
  const std::shared_ptr<RingTransport> old = std::exchange(rings_[device], ring);
  lock.unlock();
  if (old) old->Close(absl::UnavailableError(device + "'s worker has been replaced"));
  // Close may have missed it.
  if (const absl::Status health = socket_.health(); !health.ok()) ring->Close(health);
  return ring;
}

std::vector<std::shared_ptr<RingTransport>> LocalLink::rings() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<RingTransport>> all;
  all.reserve(rings_.size());
  for (const auto& [device, ring] : rings_) all.push_back(ring);
  return all;
}

void LocalLink::FailSignals(const ipc::Step::Points& signals, const absl::Status& cause) {
  for (const auto& [timeline, value] : signals) socket_.Settle(timeline, value, cause);
  socket_.AwaitSettles({}).IgnoreError();
}

void LocalLink::EndSubmissions(const absl::Status& cause) {
  socket_.Refuse(cause);
  for (const auto& ring : rings()) ring->Close(socket_.health());
}

void LocalLink::Close(const absl::Status& cause) {
  EndSubmissions(cause);
  socket_.Close(cause);
  timelines_->Close();
}

}  // namespace shunter::client::internal
