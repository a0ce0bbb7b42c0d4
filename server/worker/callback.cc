#include "server/worker/callback.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/socket.h"
#include "shunter/local/v1/local.pb.h"

namespace shunter::worker {
namespace {

constexpr uint64_t kLeastSharedBytes = 4096;
// Larger copies leave the scheduler thread.
constexpr uint64_t kMostQuickBytes = 64 << 10;

int SocketOption(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  return getsockopt(socket, SOL_SOCKET, name, &value, &size) == 0 ? value : -1;
}

}  // namespace

Outcome Callback::Call(std::shared_ptr<const HostJob> job) {
  const auto outcome = std::make_shared<Eventual<void>>();
  if (!turns_.empty()) {
    const auto skipped = [](const Turn& turn) { return turn.outcome.expired(); };
    turns_.erase(std::remove_if(turns_.begin() + 1, turns_.end(), skipped), turns_.end());
  }
  turns_.push_back({std::move(job), outcome});
  // The device gets its next step first.
  if (turns_.size() == 1) background_.Defer([self = shared_from_this()] { self->StartNext(); });
  return outcome;
}

void Callback::StartNext() {
  if (turns_.front().outcome.expired()) return End(absl::CancelledError());
  if (!broken_.ok()) return End(WithContext(broken_, "an earlier call has broken it"));
  if (const absl::Status status = MakeRoom(turns_.front().job->size); !status.ok()) {
    return End(status);
  }
  Copy(Way::kToClient, [self = shared_from_this()] { self->Send(); });
}

absl::Status Callback::MakeRoom(uint64_t size) {
  if (shared_ && shared_->bytes().size() >= size) return absl::OkStatus();
  size = std::bit_ceil(std::max(size, kLeastSharedBytes));
  ASSIGN_OR_RETURN(UniqueFd fd, CreateSharedMemory("shunter-host-call", size));
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::Shared(fd.get(), size, Mapping::Access::kReadWrite));
  shared_ = background_.Share(std::make_unique<Mapping>(std::move(mapping)));
  unsent_ = std::move(fd);
  return absl::OkStatus();
}

void Callback::Copy(Way way, std::function<void()> then) {
  const HostJob& job = *turns_.front().job;
  const auto copy = [&job, way, shared = shared_->bytes()] {
    for (const HostJob::Tensor& tensor : job.tensors) {
      const std::span<std::byte> theirs = shared.subspan(tensor.offset, tensor.size);
      if (way == Way::kToClient) {
        std::ranges::copy(job.BytesOf(tensor), theirs.begin());
      } else if (tensor.written) {
        std::ranges::copy(theirs, job.BytesOf(tensor).begin());
      }
    }
    return true;
  };
  if (job.size > kMostQuickBytes) {
    return background_.Run(Background::Kind::kMemory, copy,
                           [then = std::move(then)](bool /*copied*/) { then(); });
  }
  copy();
  then();
}

void Callback::Send() {
  const HostJob& job = *turns_.front().job;
  local::v1::HostCall call;
  call.set_number(++number_);
  for (const HostJob::Tensor& tensor : job.tensors) {
    local::v1::HostCall::Tensor& sent = tensor.written ? *call.add_write() : *call.add_read();
    sent.set_type(static_cast<v1::DataType>(tensor.type));
    sent.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    sent.set_offset(tensor.offset);
  }
  const UniqueFd memory = std::move(unsent_);
  if (memory.valid()) call.set_memory_size(shared_->bytes().size());
  const std::array fds = {memory.get()};
  const absl::Status sent = ipc::SendPacket(socket(), call.SerializeAsString(),
                                            std::span(fds).first(memory.valid() ? 1 : 0));
  if (!sent.ok()) return Break(absl::AbortedError(sent.message()));
  awaited_ = true;
  // The timer keeps this alive, and so the socket open, for a call that has been cancelled.
  timer_ = background_.After(job.timeout, [self = shared_from_this(), timeout = job.timeout] {
    self->Break(absl::DeadlineExceededError(
        absl::StrCat("it has not returned after ", timeout / std::chrono::milliseconds(1), " ms")));
  });
}

void Callback::Hear() {
  if (!awaited_) return;
  const absl::StatusOr<ipc::Packet> packet = ipc::ReceivePacket(socket(), {});
  if (absl::IsDeadlineExceeded(packet.status())) return;
  if (!packet.ok()) return Break(absl::AbortedError("its process has gone, or has released it"));
  local::v1::HostReturn answer;
  if (!answer.ParseFromString(packet->bytes) || answer.number() != number_) {
    return Break(absl::AbortedError("its answer is malformed, or is that of another call"));
  }
  awaited_ = false;
  timer_ = nullptr;
  if (answer.has_failure()) return End(absl::AbortedError(Printable(answer.failure())));
  Copy(Way::kFromClient, [self = shared_from_this()] { self->End(absl::OkStatus()); });
}

void Callback::Break(const absl::Status& cause) {
  awaited_ = false;
  timer_ = nullptr;
  broken_ = cause;
  End(cause);
}

void Callback::End(const absl::Status& status) {
  const Outcome outcome = turns_.front().outcome.lock();
  turns_.pop_front();
  if (!turns_.empty()) background_.Defer([self = shared_from_this()] { self->StartNext(); });
  if (outcome) Settle(*outcome, status);
}

absl::StatusOr<std::shared_ptr<Callback>> Callbacks::Adopt(std::shared_ptr<const UniqueFd> socket) {
  if (SocketOption(socket->get(), SO_DOMAIN) != AF_UNIX ||
      SocketOption(socket->get(), SO_TYPE) != SOCK_SEQPACKET) {
    return absl::InvalidArgumentError("a callback's fd must be a Unix socket of SOCK_SEQPACKET");
  }
  if (!doorbells_) doorbells_ = std::make_unique<Doorbells>(wake_);
  const uint64_t key = ++last_key_;
  RETURN_IF_ERROR(doorbells_->Add(key, socket->get()));
  const auto forget = [this, key](Callback* unused) {
    doorbells_->Remove(unused->socket());
    all_.erase(key);
    std::default_delete<Callback>()(unused);
  };
  std::shared_ptr<Callback> callback(
      std::make_unique<Callback>(background_, std::move(socket)).release(), forget);
  all_[key] = callback;
  return callback;
}

bool Callbacks::Listen() {
  if (!doorbells_) return false;
  const std::vector<uint64_t> keys = doorbells_->Take();
  for (const uint64_t key : keys) {
    if (const auto found = all_.find(key); found != all_.end()) found->second.lock()->Hear();
  }
  return !keys.empty();
}

}  // namespace shunter::worker
