#include "shunter/client.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/status.h"
#include "clients/cpp/connection.h"
#include "clients/cpp/direct_calls.h"

namespace shunter::client {
namespace {

using internal::Access;
using internal::CheckText;
using internal::Resource;
using internal::Stub;

template <typename Repeated>
std::vector<typename Repeated::value_type> ToVector(const Repeated& values) {
  return {values.begin(), values.end()};
}

std::vector<Parameter> ToParameters(const google::protobuf::RepeatedPtrField<v1::Parameter>& all) {
  constexpr uint32_t kDefaultAlignment = 16;
  std::vector<Parameter> result;
  for (const v1::Parameter& one : all) {
    result.push_back({one.name(), static_cast<DataType>(one.type()), ToVector(one.shape()),
                      one.alignment() == 0 ? kDefaultAlignment : one.alignment(), one.state(),
                      one.length()});
  }
  return result;
}

ModuleInfo ToModuleInfo(const v1::Module& module) {
  ModuleInfo info{.id = module.id(),
                  .label = module.label(),
                  .names = ToVector(module.names()),
                  .size_bytes = module.size_bytes(),
                  .targets = ToVector(module.targets()),
                  .devices = ToVector(module.devices()),
                  .quarantined = ToVector(module.quarantined())};
  for (const v1::Signature& entry : module.entry_points()) {
    Signature signature{.name = entry.name(),
                        .inputs = ToParameters(entry.inputs()),
                        .outputs = ToParameters(entry.outputs())};
    for (const v1::Dimension& dimension : entry.dimensions()) {
      signature.dimensions.push_back({dimension.name(), dimension.min(), dimension.max()});
    }
    info.entry_points.push_back(std::move(signature));
  }
  return info;
}

// Leaves `chunk` empty at the end of the file.
absl::Status ReadChunk(int fd, std::string& chunk) {
  chunk.resize(internal::kChunkBytes);
  const ssize_t size = TEMP_FAILURE_RETRY(read(fd, chunk.data(), chunk.size()));
  if (size < 0) return SystemError("cannot read", errno);
  chunk.resize(size);
  return absl::OkStatus();
}

// `request` is the first message, less its data.
absl::StatusOr<ModuleInfo> SendModule(internal::Channel& channel, int fd,
                                      v1::LoadModuleRequest request, const Patience& patience) {
  RETURN_IF_ERROR(ReadChunk(fd, *request.mutable_data()));
  internal::Rpc rpc(channel, patience);
  v1::Module module;
  const auto stream =
      channel.stub().AsyncLoadModule(rpc.context(), &module, rpc.queue(), rpc.tag());
  absl::Status reading;
  for (bool open = rpc.Await(); open && reading.ok();) {
    stream->Write(request, rpc.tag());
    if (!rpc.Await()) break;
    request.Clear();
    reading = ReadChunk(fd, *request.mutable_data());
    if (request.data().empty()) {
      stream->WritesDone(rpc.tag());
      rpc.Await();
      open = false;
    }
  }
  if (!reading.ok()) rpc.context()->TryCancel();
  reading.Update(rpc.Finish(*stream));
  RETURN_IF_ERROR(reading);
  return ToModuleInfo(module);
}

absl::StatusOr<std::shared_ptr<Resource>> Accept(
    const std::shared_ptr<internal::Connection>& connection, const std::string& token,
    v1::AcceptRequest::Kind kind, const Patience& patience) {
  RETURN_IF_ERROR(CheckText({token}));
  v1::AcceptRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), connection->OpenSession());
  request.set_token(token);
  request.set_kind(kind);
  ASSIGN_OR_RETURN(const v1::AcceptResponse taken,
                   connection->channel().Unary(&Stub::AsyncAccept, request, patience));
  auto resource =
      std::make_shared<Resource>(connection, taken.handle(), taken.device(), taken.size());
  resource->may_signal = taken.may_signal();
  return resource;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::string& address, const Patience& patience,
                                       const Credentials& credentials) {
  std::string chosen = address;
  if (const char* variable = std::getenv("SHUNTER_ADDRESS"); chosen.empty()) {
    chosen = variable != nullptr && *variable != '\0' ? variable : "127.0.0.1:8001";
  }
  ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(chosen, credentials));
  Client client(std::move(connection));
  absl::Status status =
      client
          .ListDevices({patience.timeout.value_or(std::chrono::seconds(10)), patience.interrupted})
          .status();
  if (status.ok()) return client;
  if (absl::IsUnavailable(status) || absl::IsCancelled(status) || absl::IsUnauthenticated(status)) {
    return status;
  }
  return absl::UnavailableError(
      absl::StrCat("no daemon answers at ", Quote(chosen), ": ", status.ToString()));
}

void Client::Close() const { connection_->Close(); }

absl::StatusOr<DeviceList> Client::ListDevices(const Patience& patience) const {
  ASSIGN_OR_RETURN(
      const v1::ListDevicesResponse response,
      connection_->channel().Unary(&Stub::AsyncListDevices, v1::ListDevicesRequest(), patience));
  DeviceList list;
  for (const v1::Device& device : response.devices()) {
    list.devices.push_back({device.name(), device.target(), device.description(), device.uuid(),
                            device.architecture(), device.memory_bytes(), device.numa_node(),
                            device.ready(), device.worker_pid()});
  }
  for (const auto& missing : response.missing()) list.missing[missing.target()] = missing.reason();
  return list;
}

absl::StatusOr<ModuleInfo> Client::LoadModule(const std::filesystem::path& file,
                                              const LoadOptions& options,
                                              const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({options.name, options.device}));
  ASSIGN_OR_RETURN(const UniqueFd fd, OpenFile(file, O_RDONLY));
  v1::LoadModuleRequest request;
  request.set_name(options.name);
  request.set_device(options.device);
  if (options.name.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_session(), connection_->OpenSession());
  } else {
    // Earlier submissions must get what had the name.
    RETURN_IF_ERROR(connection_->Flush(internal::Deferrals::kModules, patience));
  }
  auto module = SendModule(connection_->channel(), fd.get(), std::move(request), patience);
  if (!options.name.empty()) connection_->direct().ForgetResolutions();
  if (!module.ok()) return WithContext(module.status(), Quote(file.native()));
  return module;
}

absl::StatusOr<ModuleInfo> Client::GetModule(const std::string& module,
                                             const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({module}));
  v1::GetModuleRequest request;
  request.set_module(module);
  ASSIGN_OR_RETURN(const v1::Module response,
                   connection_->channel().Unary(&Stub::AsyncGetModule, request, patience));
  return ToModuleInfo(response);
}

absl::StatusOr<std::vector<ModuleInfo>> Client::ListModules(const Patience& patience) const {
  ASSIGN_OR_RETURN(
      const v1::ListModulesResponse response,
      connection_->channel().Unary(&Stub::AsyncListModules, v1::ListModulesRequest(), patience));
  std::vector<ModuleInfo> modules;
  for (const v1::Module& module : response.modules()) modules.push_back(ToModuleInfo(module));
  return modules;
}

absl::StatusOr<std::string> Client::GetOverview(const Patience& patience) const {
  ASSIGN_OR_RETURN(
      const v1::Overview overview,
      connection_->channel().Unary(&Stub::AsyncGetOverview, v1::GetOverviewRequest(), patience));
  return overview.json();
}

absl::Status Client::UnloadModule(const std::string& module, const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({module}));
  RETURN_IF_ERROR(connection_->Flush(internal::Deferrals::kModules, patience));
  connection_->direct().ForgetResolutions();
  v1::UnloadModuleRequest request;
  request.set_module(module);
  request.set_session(connection_->session());
  return connection_->channel().Unary(&Stub::AsyncUnloadModule, request, patience).status();
}

absl::StatusOr<std::vector<Tensor>> Client::Invoke(const Invocation& invocation,
                                                   const Patience& patience) const {
  uint64_t total = 0;
  for (const TensorView& input : invocation.inputs) total += input.data.size();
  if (total > internal::kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the inputs hold ", FormatBytes(total), " and one call carries at most ",
        FormatBytes(internal::kMaxMessageBytes), "; put them in buffers and use a queue"));
  }

  return connection_->direct().Invoke(connection_, invocation, patience);
}

absl::StatusOr<Resolution> Client::Resolve(const CudaStream& stream, const Invocation& invocation,
                                           const Patience& patience) const {
  RETURN_IF_ERROR(connection_->RequireLocal().status());
  ASSIGN_OR_RETURN(const std::string device,
                   connection_->direct().DeviceOf(stream.device, patience));
  ASSIGN_OR_RETURN(const auto resolution,
                   connection_->direct().Resolve(invocation, device, patience));
  return Resolution(*resolution);
}

absl::StatusOr<Resolution> Client::Resolve(const Invocation& invocation,
                                           const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  ASSIGN_OR_RETURN(const std::string device, internal::DeviceFor(invocation));
  ASSIGN_OR_RETURN(const auto resolution,
                   connection_->direct().Resolve(invocation, device, patience));
  return Resolution(*resolution);
}

absl::StatusOr<Submission> Client::InvokeOn(const CudaStream& stream, const Invocation& invocation,
                                            std::span<const std::span<std::byte>> outputs,
                                            const Patience& patience) const {
  return connection_->direct().InvokeOn(connection_, stream, invocation, outputs, patience);
}

bool Client::local() const {
  const absl::StatusOr<internal::LocalLink*> link = connection_->RequireLocal();
  return link.ok() && (*link)->socket().health().ok();
}

absl::StatusOr<Buffer> Client::CreateBuffer(const std::string& device, uint64_t size,
                                            const Patience& patience) const {
  ASSIGN_OR_RETURN(const uint64_t handle, connection_->CreateBuffer(device, size, patience));
  return Access::Make<Buffer>(std::make_shared<Resource>(connection_, handle, device, size));
}

absl::StatusOr<Buffer> Client::CreatePooledBuffer(const std::string& device, uint64_t size,
                                                  const Patience& patience) const {
  ASSIGN_OR_RETURN(const uint64_t handle,
                   connection_->CreateBuffer(device, size, patience, /*pooled=*/true));
  auto buffer = std::make_shared<Resource>(connection_, handle, device, size);
  buffer->pooled = true;
  return Access::Make<Buffer>(std::move(buffer));
}

absl::StatusOr<Buffer> Client::CreateHostBuffer(const std::string& device, uint64_t size,
                                                const Patience& patience) const {
  ASSIGN_OR_RETURN(const UniqueFd memory, CreateSharedMemory("shunter-host-buffer", size));
  return ImportBuffer(device, memory.get(), size, patience);
}

absl::StatusOr<Buffer> Client::ImportBuffer(const std::string& device, int fd, uint64_t size,
                                            const Patience& patience) const {
  ASSIGN_OR_RETURN(const uint64_t handle,
                   connection_->ImportBuffer(device, fd, size, false, patience));
  return Access::Make<Buffer>(std::make_shared<Resource>(connection_, handle, device, size));
}

absl::StatusOr<Buffer> Client::AcceptBuffer(const std::string& token,
                                            const Patience& patience) const {
  ASSIGN_OR_RETURN(auto buffer, Accept(connection_, token, v1::AcceptRequest::BUFFER, patience));
  return Access::Make<Buffer>(std::move(buffer));
}

absl::StatusOr<Timeline> Client::AcceptTimeline(const std::string& token,
                                                const Patience& patience) const {
  ASSIGN_OR_RETURN(auto timeline,
                   Accept(connection_, token, v1::AcceptRequest::TIMELINE, patience));
  return Access::Make<Timeline>(std::move(timeline));
}

absl::StatusOr<Timeline> Client::CreateTimeline(const Patience& patience) const {
  v1::CreateTimelineRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), connection_->OpenSession());
  ASSIGN_OR_RETURN(const v1::Handle handle,
                   connection_->channel().Unary(&Stub::AsyncCreateTimeline, request, patience));
  return Access::Make<Timeline>(std::make_shared<Resource>(connection_, handle.value()));
}

absl::StatusOr<Queue> Client::CreateQueue(const std::string& device, int32_t priority,
                                          const Patience& patience) const {
  return CreateQueue(device, priority, DebugMode::kNone, patience);
}

absl::StatusOr<Queue> Client::CreateQueue(const std::string& device, int32_t priority,
                                          DebugMode debug, const Patience& patience) const {
  return CreateQueue(device, QueueOptions{priority, debug}, patience);
}

absl::StatusOr<Queue> Client::CreateQueue(const std::string& device, const QueueOptions& options,
                                          const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({device}));
  ASSIGN_OR_RETURN(const uint64_t handle, connection_->CreateQueue(device, options, patience));
  return Access::Make<Queue>(std::make_shared<Resource>(connection_, handle, device));
}

absl::StatusOr<File> Client::ImportFile(const std::string& device, int fd,
                                        const Patience& patience) const {
  ASSIGN_OR_RETURN(const uint64_t handle,
                   connection_->ImportFile(device, local::v1::ImportFile::FILE, fd, patience));
  return Access::Make<File>(std::make_shared<Resource>(connection_, handle, device));
}

absl::StatusOr<std::string> Client::Trace(std::chrono::milliseconds duration,
                                          const std::function<void()>& begun,
                                          const Patience& patience) const {
  RETURN_IF_ERROR(internal::CheckNotForked());
  v1::TraceRequest request;
  // The daemon refuses both ends of this range.
  request.set_milliseconds(std::clamp<int64_t>(duration.count(), 0, UINT32_MAX));
  internal::Channel& channel = connection_->channel();
  internal::Rpc rpc(channel, patience);
  const auto stream = channel.stub().AsyncTrace(rpc.context(), request, rpc.queue(), rpc.tag());
  v1::TraceResponse response;
  const auto next = [&] {
    stream->Read(&response, rpc.tag());
    return rpc.Await();
  };
  bool open = rpc.Await() && next();
  if (open && begun) begun();
  std::string trace;
  for (; open; open = next()) trace += response.data();
  RETURN_IF_ERROR(rpc.Finish(*stream));
  return trace;
}

}  // namespace shunter::client
