#include "clients/cpp/connection.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "clients/cpp/direct_calls.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/fork.h"
#include "clients/cpp/patience.h"

namespace shunter::client::internal {
namespace {

// Stands in for a transport that cannot be had.
class DeadEnd final : public Transport {
 public:
  DeadEnd(LocalLink* link, const absl::Status& cause) : link_(link) { End(cause); }

 private:
  void Send(std::string_view /*record*/) override {}
  void FailSignals(const ipc::Step::Points& signals, const absl::Status& cause) override {
    if (link_ != nullptr && !signals.empty()) link_->FailSignals(signals, cause);
  }

  LocalLink* link_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const Credentials& credentials) {
  RETURN_IF_ERROR(CheckNotForked());
  ASSIGN_OR_RETURN(auto channel, OpenGrpcChannel(address, credentials));
  return std::shared_ptr<Connection>(std::make_unique<Connection>(channel, address).release(),
                                     [](Connection* unused) {
                                       if (!Forked()) std::default_delete<Connection>()(unused);
                                     });
}

Connection::Connection(std::shared_ptr<grpc::Channel> channel, const std::string& address)
    : channel_(std::move(channel), address),
      address_(address),
      may_be_local_(MayBeLocal(address)),
      link_(absl::FailedPreconditionError(
          "the address is not loopback or unix:, or $SHUNTER_TRANSPORT is grpc")),
      direct_(std::make_unique<DirectCalls>(*this)) {}

Connection::~Connection() { Close(); }

absl::StatusOr<std::string> Connection::OpenSession() {
  RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  if (!session_.empty()) return session_;

  // A deadline on the call would end the session too, so only the opening is timed.
  const Time limit = Clock::now() + std::chrono::seconds(30);
  auto call = std::make_unique<Rpc>(
      channel_, Patience{.interrupted = [limit] { return Clock::now() > limit; }});
  v1::OpenSessionRequest request;
  request.set_client_name(
      absl::StrCat(Printable(program_invocation_short_name), ", pid ", getpid()));
  auto events =
      channel_.stub().AsyncOpenSession(call->context(), request, call->queue(), call->tag());
  v1::SessionEvent event;
  if (call->Await()) {
    events->Read(&event, call->tag());
    call->Await();
  }
  if (event.session().empty()) {
    absl::Status status = call->Finish(*events);
    if (!status.ok() && !absl::IsCancelled(status)) return status;
    return absl::UnavailableError("the daemon opened no session within 30 s");
  }
  session_ = event.session();
  session_call_ = std::move(call);
  session_events_ = std::move(events);
  if (may_be_local_) link_ = LocalLink::Join(address_, event);
  LocalLink* const link = link_.ok() ? link_->get() : nullptr;
  stream_ = std::make_shared<SubmitStream>(channel_, session_, [link](const absl::Status& cause) {
    if (link != nullptr) link->Close(cause);
  });
  local_ = link;
  return session_;
}

std::string Connection::session() {
  if (Forked()) return "";
  const std::lock_guard lock(mutex_);
  return session_;
}

absl::StatusOr<LocalLink*> Connection::RequireLocal() {
  RETURN_IF_ERROR(CheckNotForked());
  if (LocalLink* link = local()) return link;
  if (may_be_local_) RETURN_IF_ERROR(OpenSession().status());
  if (LocalLink* link = local()) return link;
  return absl::FailedPreconditionError(
      absl::StrCat("this needs a local connection to the daemon: ", link_.status().message()));
}

std::shared_ptr<Transport> Connection::TransportTo(const std::string& device) {
  if (Forked()) return std::make_shared<DeadEnd>(nullptr, CheckNotForked());
  LocalLink* const link = local();
  if (link == nullptr) return stream_;
  absl::StatusOr<std::shared_ptr<RingTransport>> ring = link->RingTo(device, {});
  if (ring.ok()) return *std::move(ring);
  return std::make_shared<DeadEnd>(link, ring.status());
}

std::vector<Connection::Fence> Connection::SendFences() {
  std::vector<Fence> fences;
  if (local() == nullptr) return fences;
  std::string record;
  ipc::Step{.header = {.kind = ipc::StepKind::kFence}}.WriteTo(record);
  for (const auto& ring : local()->rings()) {
    if (ring->Idle()) continue;
    ring->Submit(fences.emplace_back(ring, std::make_shared<Outcome>()).outcome, record);
  }
  return fences;
}

void Connection::ReleaseLater(uint64_t handle) {
  if (Forked()) return;
  // The last callback to go sends it.
  const std::shared_ptr<void> release(nullptr, [this, handle](void*) { stream_->Release(handle); });
  for (const auto& [ring, outcome] : SendFences()) ring->Then(*outcome, [release] {});
}

absl::StatusOr<uint64_t> Connection::CreateBuffer(const std::string& device, uint64_t size,
                                                  const Patience& patience, bool pooled) {
  RETURN_IF_ERROR(CheckText({device}));
  v1::CreateBufferRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), OpenSession());
  request.set_device(device);
  request.set_size(size);
  request.set_pooled(pooled);
  ASSIGN_OR_RETURN(const v1::Handle buffer,
                   channel_.Unary(&Stub::AsyncCreateBuffer, request, patience));
  return buffer.value();
}

absl::StatusOr<uint64_t> Connection::ImportBuffer(const std::string& device, int fd, uint64_t size,
                                                  bool staging, const Patience& patience) {
  local::v1::ImportBuffer import;
  import.set_device(device);
  import.set_size(size);
  import.set_staging(staging);
  return ImportBuffer(import, fd, patience);
}

absl::StatusOr<uint64_t> Connection::ImportBuffer(const local::v1::ImportBuffer& import, int fd,
                                                  const Patience& patience) {
  RETURN_IF_ERROR(CheckText({import.device()}));
  local::v1::Request request;
  *request.mutable_import_buffer() = import;
  return Import(request, fd, patience);
}

absl::StatusOr<uint64_t> Connection::ImportFile(const std::string& device,
                                                local::v1::ImportFile::Kind kind, int fd,
                                                const Patience& patience) {
  RETURN_IF_ERROR(CheckText({device}));
  local::v1::Request request;
  request.mutable_import_file()->set_device(device);
  request.mutable_import_file()->set_kind(kind);
  return Import(request, fd, patience);
}

absl::StatusOr<uint64_t> Connection::Import(const local::v1::Request& request, int fd,
                                            const Patience& patience) {
  if (fcntl(fd, F_GETFD) < 0)
    return absl::InvalidArgumentError(absl::StrCat("fd ", fd, " is not open"));
  ASSIGN_OR_RETURN(LocalLink* const link, RequireLocal());
  const auto answer = link->socket().Call(request, patience, {&fd, 1});
  for (const uint64_t orphan : link->socket().TakeOrphans()) ReleaseLater(orphan);
  RETURN_IF_ERROR(answer.status());
  return answer->reply.buffer();
}

absl::StatusOr<uint64_t> Connection::CreateQueue(const std::string& device,
                                                 const QueueOptions& options,
                                                 const Patience& patience) {
  v1::CreateQueueRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), OpenSession());
  request.set_device(device);
  request.set_priority(options.priority);
  request.set_debug(static_cast<v1::DebugMode>(options.debug));
  if (options.deadline) request.set_deadline_microseconds(ToMicroseconds(*options.deadline));
  ASSIGN_OR_RETURN(const v1::Handle queue,
                   channel_.Unary(&Stub::AsyncCreateQueue, request, patience));
  // So that the first submission does not wait for it.
  if (LocalLink* link = local()) link->RingTo(device, patience).IgnoreError();
  const std::lock_guard lock(mutex_);
  queue_device_ = device;
  return queue.value();
}

absl::Status Connection::Flush(uint64_t handle, const Patience& patience) {
  RETURN_IF_ERROR(CheckNotForked());
  RETURN_IF_ERROR(deferrals_.Wait(handle, patience));
  if (LocalLink* link = local()) {
    if (absl::Status status = link->socket().AwaitSettles(patience); GaveUp(status)) return status;
  }
  for (const auto& [ring, outcome] : SendFences()) {
    const absl::Status status = ring->Wait(*outcome, patience);
    if (!outcome->done) return status;
  }
  return FlushStream(patience);
}

absl::Status Connection::FlushStream(const Patience& patience) {
  std::unique_lock lock(mutex_);
  if (!stream_ || stream_->Idle()) return absl::OkStatus();
  const std::string device = queue_device_;
  lock.unlock();

  // The daemon takes steps in order, and an empty submission on a new queue waits for nothing. If
  // there is no queue to be had, the submission's refusal serves as well as its success.
  const absl::StatusOr<uint64_t> queue = CreateQueue(device, {}, patience);
  if (absl::IsCancelled(queue.status())) return queue.status();
  ipc::Step marker = {.header = {.queue = queue.value_or(0)}};
  const auto outcome = std::make_shared<Outcome>();
  stream_->Submit(outcome, EncodeBarrier(marker));
  if (queue.ok()) stream_->Release(*queue);
  const absl::Status status = stream_->Wait(*outcome, patience);
  return outcome->done ? absl::OkStatus() : status;
}

void Connection::Close() {
  if (Forked()) return;
  if (LocalLink* link = local()) {
    // The end of the session must not overtake a signal from a stream.
    link->socket().AwaitSettles({std::chrono::seconds(1)}).IgnoreError();
    link->EndSubmissions(ClosedError());
  }
  channel_.Close();
  const std::lock_guard lock(mutex_);
  if (LocalLink* link = local()) link->Close(ClosedError());
  if (stream_) stream_->Close();
  direct_->DropIdleBlocks();
  if (session_events_) {
    session_call_->Finish(*session_events_).IgnoreError();
    session_events_.reset();
    session_call_.reset();
  }
}

Resource::~Resource() {
  if (Forked()) {
    // Giving the slot back takes a lock that a thread of the parent may have held.
    std::ignore = std::make_unique<TimelineView::Slot>(std::move(slot)).release();
    return;
  }
  if (memory) connection->direct().Forget(memory.get());
  if (settling) connection->local()->socket().AwaitSettles({}).IgnoreError();
  if (!released) connection->ReleaseLater(handle);
}

}  // namespace shunter::client::internal
