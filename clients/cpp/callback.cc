// Answers a worker's HostCalls (shunter/local/v1/local.proto) with a function of the client's.

#include <cxxabi.h>

#include <thread>

#include "base/data_type.h"
#include "base/status.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/encoding.h"
#include "clients/cpp/fork.h"
#include "proto/ipc/socket.h"
#include "shunter/client.h"

namespace shunter::client {
namespace {

// Belongs to its thread, which nobody joins: the function may hang, or release its own handle.
class CallbackServer {
 public:
  CallbackServer(UniqueFd socket, HostFunction function)
      : function_(std::move(function)), socket_(std::move(socket)), unforked_(socket_.get()) {}

  // Until the worker closes its end.
  void Serve() {
    while (true) {
      const auto packet = ipc::ReceivePacket(socket_.get(), std::chrono::hours(1));
      if (absl::IsDeadlineExceeded(packet.status())) continue;
      if (!packet.ok()) return;
      const absl::Status status = Answer(*packet);
      // The function has forked, and this is the child.
      if (internal::Forked() || !Reply(status).ok()) return;
    }
  }

 private:
  absl::Status Answer(const ipc::Packet& packet) {
    if (!call_.ParseFromString(packet.bytes)) return absl::DataLossError("the call is garbled");
    if (call_.memory_size() != 0) {
      memory_ = std::make_shared<Mapping>();
      if (packet.fds.size() != 1) {
        return absl::ResourceExhaustedError("an fd did not arrive; too many files may be open");
      }
      ASSIGN_OR_RETURN(*memory_, Mapping::Shared(packet.fds[0].get(), call_.memory_size(),
                                                 Mapping::Access::kReadWrite));
    }
    HostCall call = {.memory = memory_};
    RETURN_IF_ERROR(Locate(call_.read(), call.read));
    RETURN_IF_ERROR(Locate(call_.write(), call.write));
    try {
      return function_(call);
    } catch (const abi::__forced_unwind&) {
      // pthread_exit, which is how Python ends a thread at its own exit.
      throw;
    } catch (const std::exception& error) {
      return absl::AbortedError(error.what());
    } catch (...) {
      return absl::AbortedError("it threw something that is not a std::exception");
    }
  }

  template <typename Byte>
  absl::Status Locate(const auto& tensors, std::vector<HostTensor<Byte>>& located) const {
    const std::span<std::byte> bytes = memory_->bytes();
    located.reserve(tensors.size());
    for (const local::v1::HostCall::Tensor& tensor : tensors) {
      const std::span<const int64_t> shape(tensor.shape().data(), tensor.shape().size());
      const uint64_t size =
          SizeOf(static_cast<shunter::DataType>(tensor.type())) * CountElements(shape);
      if (tensor.offset() > bytes.size() || size > bytes.size() - tensor.offset()) {
        return absl::DataLossError("the client could not map the call's tensors");
      }
      located.push_back({static_cast<DataType>(tensor.type()),
                         {shape.begin(), shape.end()},
                         bytes.subspan(tensor.offset(), size)});
    }
    return absl::OkStatus();
  }

  absl::Status Reply(const absl::Status& status) const {
    local::v1::HostReturn reply;
    reply.set_number(call_.number());
    if (!status.ok()) {
      const std::string text(status.message());
      reply.set_failure(internal::CheckText({text}).ok() ? text : Printable(text));
    }
    return ipc::SendPacket(socket_.get(), reply.SerializeAsString());
  }

  const HostFunction function_;
  const UniqueFd socket_;
  // Its closing is how the worker hears of this process's death.
  const internal::ClosedInChildren unforked_;
  std::shared_ptr<Mapping> memory_ = std::make_shared<Mapping>();
  local::v1::HostCall call_;
};

}  // namespace

absl::StatusOr<Callback> Client::CreateCallback(const std::string& device, HostFunction function,
                                                const Patience& patience) const {
  if (!function) return absl::InvalidArgumentError("the callback's function is empty");
  RETURN_IF_ERROR(internal::CheckNotForked());
  ASSIGN_OR_RETURN(auto ends, ipc::CreateSocketPair());
  const internal::ClosedInChildren unforked(ends.second.get());
  auto server = std::make_unique<CallbackServer>(std::move(ends.first), std::move(function));
  ASSIGN_OR_RETURN(const uint64_t handle,
                   connection_->ImportFile(device, local::v1::ImportFile::CALLBACK,
                                           ends.second.get(), patience));
  auto resource = std::make_shared<internal::Resource>(connection_, handle, device);
  std::thread([server = std::move(server)] { server->Serve(); }).detach();
  return internal::Access::Make<Callback>(std::move(resource));
}

}  // namespace shunter::client
