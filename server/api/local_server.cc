#include "server/api/local_server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/control/client_ring.h"
#include "server/control/placement.h"
#include "server/control/semaphore_tie.h"
#include "server/control/timeline_page.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::api {
namespace {

using local::v1::Reply;
using local::v1::Request;

// Beyond this many connections that have not joined a session, the oldest is closed.
constexpr size_t kMaxStrangers = 1024;

}  // namespace

// One connection.
class LocalServer::Peer : public std::enable_shared_from_this<Peer> {
 public:
  Peer(const Domains& domains, UniqueFd socket) : domains_(domains), socket_(std::move(socket)) {}

  int socket() const { return socket_.get(); }
  bool joined() const { return session_ != nullptr; }

  // Takes one packet. False if the connection is over.
  bool Read() {
    absl::StatusOr<ipc::Packet> packet = ipc::ReceivePacket(socket(), {});
    if (!packet.ok()) return absl::IsDeadlineExceeded(packet.status());
    Request request;
    const absl::Status status = request.ParseFromString(packet->bytes)
                                    ? Handle(request, packet->fds)
                                    : absl::InvalidArgumentError("the packet is not a Request");
    if (!status.ok()) Fail(status);
    return true;
  }

  void End() {
    if (session_) daemon_->EndSession(*session_);
  }

 private:
  absl::Status Handle(const Request& request, std::vector<UniqueFd>& fds) {
    if (request.has_join() == joined()) {
      return absl::FailedPreconditionError("Join must be the first request, and come once");
    }
    switch (request.kind_case()) {
      case Request::kJoin:
        return Join(request.join());
      case Request::kAttach: {
        ASSIGN_OR_RETURN(
            const std::vector<UniqueFd> ring,
            control::ClientRing::Attach(session_, daemon_->services(), request.attach()));
        return Send({}, std::array{ring[0].get(), ring[1].get()});
      }
      case Request::kExportBuffer:
        return Export(request.export_buffer());
      case Request::kImportBuffer:
        return Import(request.import_buffer(), fds);
      case Request::kImportFile:
        return Import(request.import_file(), fds);
      case Request::kMirrorTimeline: {
        ASSIGN_OR_RETURN(const auto timeline,
                         session_->FindTimeline(request.mirror_timeline().timeline()));
        RETURN_IF_ERROR(page_->Mirror(*timeline, request.mirror_timeline().slot()));
        return Send({});
      }
      case Request::kSettleTimeline:
        Settle(request.settle_timeline());
        return absl::OkStatus();
      case Request::kFindReplicas:
        return FindReplicas(request.find_replicas());
      case Request::kShareSemaphore:
        return ShareSemaphore(request.share_semaphore(), fds);
      case Request::kPing:
        return Send({});
      default:
        return absl::UnimplementedError(
            "the request is empty, or of a kind that this daemon lacks");
    }
  }

  absl::Status Join(const local::v1::Join& join) {
    if (join.abi_version() != ipc::kAbiVersion) {
      return absl::FailedPreconditionError(
          absl::StrCat("the client has version ", join.abi_version(),
                       " of the ring; the daemon has ", ipc::kAbiVersion));
    }
    ASSIGN_OR_RETURN(auto found, domains_.FindSession(join.session()));
    ASSIGN_OR_RETURN(page_, control::TimelinePage::Create());
    RETURN_IF_ERROR(found.second->Join());
    std::tie(daemon_, session_) = std::move(found);
    const UniqueFd page = page_->TakeFd();
    return Send({}, std::array{page.get()});
  }

  absl::Status FindReplicas(const std::string& reference) {
    const control::Supervisor& supervisor = daemon_->supervisor();
    if (!supervisor.has_peers()) return Send({});
    ASSIGN_OR_RETURN(const auto module, daemon_->services().catalog.Find(reference));
    ASSIGN_OR_RETURN(const control::Devices devices, control::FindReplicas(supervisor, *module));
    Reply reply;
    if (devices.size() > 1 || (!module->confined() && supervisor.HasPeer(*devices[0]))) {
      for (const control::Device* device : devices) {
        local::v1::Replica& replica = *reply.add_replicas();
        replica.set_device(device->name());
        replica.set_slot(device->slot());
      }
    }
    ASSIGN_OR_RETURN(const UniqueFd board, supervisor.ShareBoard());
    return Send(reply, std::array{board.get()});
  }

  absl::Status Export(uint64_t handle) {
    ASSIGN_OR_RETURN(const auto buffer, session_->FindBuffer(handle));
    RETURN_IF_ERROR(buffer->CheckAlive());
    if (buffer->pooled()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "buffer ", handle,
          " is pooled, so its memory may move and cannot be mapped or exported; read and write it, "
          "or use an ordinary buffer"));
    }
    Reply reply;
    *reply.mutable_memory() = buffer->memory();
    const int fd = buffer->fd();
    if (fd < 0 && buffer->size() > 0) {
      return absl::FailedPreconditionError(absl::StrCat(
          "buffer ", handle, " is in the memory of ", buffer->device(),
          ", which cannot be mapped or exported; read and write it, or use a host buffer"));
    }
    return Send(reply, {&fd, fd >= 0 ? 1U : 0U});
  }

  absl::Status Import(const local::v1::ImportBuffer& import, std::vector<UniqueFd>& fds) {
    control::Buffer::Source source = {.size = import.size(), .staging = import.staging()};
    if (import.has_vulkan()) source.vulkan = import.vulkan();
    return Import(import.device(), std::move(source), fds);
  }

  absl::Status Import(const local::v1::ImportFile& import, std::vector<UniqueFd>& fds) {
    if (import.kind() != local::v1::ImportFile::FILE &&
        import.kind() != local::v1::ImportFile::CALLBACK) {
      return absl::InvalidArgumentError("the kind must be FILE or CALLBACK");
    }
    return Import(import.device(), {.file = import.kind()}, fds);
  }

  absl::Status Import(const std::string& device, control::Buffer::Source source,
                      std::vector<UniqueFd>& fds) {
    if (fds.size() != 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("an import takes one fd, and ", fds.size(), " arrived"));
    }
    if (importing_.exchange(true)) return absl::FailedPreconditionError("an import is under way");
    source.fd = std::move(fds[0]);
    session_->CreateBuffer(device, std::move(source),
                           [self = shared_from_this()](const absl::StatusOr<uint64_t>& handle) {
                             self->importing_ = false;
                             if (!handle.ok()) return self->Fail(handle.status());
                             Reply reply;
                             reply.set_buffer(*handle);
                             self->Send(reply).IgnoreError();
                           });
    return absl::OkStatus();
  }

  absl::Status ShareSemaphore(const local::v1::ShareSemaphore& share, std::vector<UniqueFd>& fds) {
    if (fds.size() > 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("a semaphore has one fd, and ", fds.size(), " arrived"));
    }
    if (importing_.exchange(true)) return absl::FailedPreconditionError("an import is under way");
    fds.resize(1);
    const absl::Status sent =
        control::TieSemaphore(*session_, daemon_->supervisor(), share, fds[0],
                              [self = shared_from_this()](const absl::StatusOr<UniqueFd>& tied) {
                                self->importing_ = false;
                                if (!tied.ok()) return self->Fail(tied.status());
                                const int fd = tied->get();
                                self->Send({}, {&fd, fd >= 0 ? 1U : 0U}).IgnoreError();
                              });
    if (!sent.ok()) importing_ = false;
    return sent;
  }

  void Settle(const local::v1::SettleTimeline& settle) {
    const auto timeline =
        session_->FindTimeline(settle.point().timeline(), control::Session::Right::kSignal);
    if (!timeline.ok()) return;
    const uint64_t value = settle.point().value();
    const absl::Status failure = ipc::FromMessage(settle.failure());
    if (failure.ok()) {
      (*timeline)->Reach(value, nullptr);
    } else if (!(*timeline)->Outcome(value)) {
      // Other sessions may be shown the text.
      (*timeline)->Fail({failure.code(), Printable(std::string(failure.message()))});
    }
  }

  // A client that leaves its replies unread is hung up on.
  absl::Status Send(Reply reply, std::span<const int> fds = {}) {
    // A packet cannot be empty.
    reply.mutable_status();
    if (!ipc::SendPacket(socket(), reply.SerializeAsString(), fds).ok()) {
      shutdown(socket(), SHUT_RDWR);
    }
    return absl::OkStatus();
  }

  void Fail(const absl::Status& status) {
    Reply reply;
    ipc::ToMessage(status, *reply.mutable_status());
    Send(reply).IgnoreError();
  }

  const Domains& domains_;
  const UniqueFd socket_;
  // These are null until it has joined.
  control::Daemon* daemon_ = nullptr;
  std::shared_ptr<control::Session> session_;
  std::shared_ptr<control::TimelinePage> page_;
  std::atomic<bool> importing_ = false;
};

LocalServer::~LocalServer() {
  if (thread_.joinable()) {
    eventfd_write(stop_.get(), 1);
    thread_.join();
  }
  std::error_code ignored;
  if (!path_.empty()) std::filesystem::remove(path_, ignored);
}

absl::Status LocalServer::Start(const std::filesystem::path& grpc_socket) {
  ASSIGN_OR_RETURN(const std::string secret, control::NewSecret());
  name_ = "@shunter-" + secret;
  ASSIGN_OR_RETURN(listeners_.emplace_back(), ipc::Listen(name_));
  if (!grpc_socket.empty()) {
    ASSIGN_OR_RETURN(listeners_.emplace_back(), ipc::Listen(grpc_socket.native() + ".local"));
    path_ = grpc_socket.native() + ".local";
    if (chmod(path_.c_str(), domains_.gate().socket_mode()) != 0) {
      return SystemError("cannot set the socket's permissions", errno);
    }
  }
  epoll_ = UniqueFd(epoll_create1(EPOLL_CLOEXEC));
  stop_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  RETURN_IF_ERROR(Watch(stop_.get()));
  for (const UniqueFd& listener : listeners_) RETURN_IF_ERROR(Watch(listener.get()));
  thread_ = std::thread([this] { Serve(); });
  return absl::OkStatus();
}

absl::Status LocalServer::Watch(int fd) {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) == 0) return absl::OkStatus();
  return SystemError("cannot watch the local socket", errno);
}

// One event at a time, so that none is about an fd that an earlier one has closed.
void LocalServer::Serve() {
  while (true) {
    epoll_event event = {};
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const int fd = event.data.fd;
    if (fd == stop_.get()) return;
    if (const auto peer = peers_.find(fd); peer == peers_.end()) {
      Accept(fd);
    } else if (!peer->second->Read()) {
      Drop(fd);
    }
  }
}

void LocalServer::Accept(int listener) {
  UniqueFd socket(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket.valid()) {
    // Out of fds, the listener stays readable.
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return;
  }
  if (!Watch(socket.get()).ok()) return;
  const auto peer = std::make_shared<Peer>(domains_, std::move(socket));
  peers_[peer->socket()] = peer;
  strangers_.push_back(peer);
  if (strangers_.size() <= kMaxStrangers) return;
  const std::shared_ptr<Peer> oldest = strangers_.front().lock();
  strangers_.pop_front();
  if (oldest && !oldest->joined()) Drop(oldest->socket());
}

void LocalServer::Drop(int fd) {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  peers_.extract(fd).mapped()->End();
}

}  // namespace shunter::api
