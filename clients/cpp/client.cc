#include "shunter/client.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "base/status.h"
#include "clients/cpp/connection.h"

namespace shunter::client {
namespace {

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
                      one.alignment() == 0 ? kDefaultAlignment : one.alignment()});
  }
  return result;
}

ModuleInfo ToModuleInfo(const v1::Module& module) {
  ModuleInfo info{.id = module.id(),
                  .label = module.label(),
                  .names = ToVector(module.names()),
                  .size_bytes = module.size_bytes(),
                  .targets = ToVector(module.targets()),
                  .devices = ToVector(module.devices())};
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

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::string& address, const Patience& patience) {
  std::string chosen = address;
  if (const char* variable = std::getenv("SHUNTER_ADDRESS"); chosen.empty()) {
    chosen = variable != nullptr && *variable != '\0' ? variable : "127.0.0.1:8001";
  }
  ASSIGN_OR_RETURN(auto channel, internal::OpenGrpcChannel(chosen));
  Client client(std::make_shared<internal::Connection>(std::move(channel), chosen));
  absl::Status status =
      client
          .ListDevices({patience.timeout.value_or(std::chrono::seconds(10)), patience.interrupted})
          .status();
  if (status.ok()) return client;
  if (absl::IsUnavailable(status) || absl::IsCancelled(status)) return status;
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
  }
  auto module = SendModule(connection_->channel(), fd.get(), std::move(request), patience);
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

absl::Status Client::UnloadModule(const std::string& module, const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({module}));
  RETURN_IF_ERROR(connection_->Flush(patience));
  v1::UnloadModuleRequest request;
  request.set_module(module);
  request.set_session(connection_->session());
  return connection_->channel().Unary(&Stub::AsyncUnloadModule, request, patience).status();
}

absl::StatusOr<std::vector<Tensor>> Client::Invoke(const Invocation& invocation,
                                                   const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({invocation.module, invocation.entry_point, invocation.device}));
  uint64_t total = 0;
  for (const TensorView& input : invocation.inputs) total += input.data.size();
  if (total > internal::kMaxMessageBytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the inputs hold ", FormatBytes(total), " and one call carries at most ",
        FormatBytes(internal::kMaxMessageBytes), "; put them in buffers and use a queue"));
  }

  v1::InvokeRequest request;
  request.set_module(invocation.module);
  request.set_entry_point(invocation.entry_point);
  request.set_device(invocation.device);
  for (const TensorView& input : invocation.inputs) {
    RETURN_IF_ERROR(CheckText({input.name}));
    v1::Tensor& tensor = *request.add_inputs();
    tensor.set_name(input.name);
    tensor.set_type(static_cast<v1::DataType>(input.type));
    tensor.mutable_shape()->Add(input.shape.begin(), input.shape.end());
    tensor.mutable_data()->assign(reinterpret_cast<const char*>(input.data.data()),
                                  input.data.size());
  }
  ASSIGN_OR_RETURN(v1::InvokeResponse response,
                   connection_->channel().Unary(&Stub::AsyncInvoke, request, patience));
  std::vector<Tensor> outputs;
  for (v1::Tensor& output : *response.mutable_outputs()) {
    outputs.push_back({output.name(), static_cast<DataType>(output.type()),
                       ToVector(output.shape()), std::move(*output.mutable_data())});
  }
  return outputs;
}

absl::StatusOr<Buffer> Client::CreateBuffer(const std::string& device, uint64_t size,
                                            const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({device}));
  v1::CreateBufferRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), connection_->OpenSession());
  request.set_device(device);
  request.set_size(size);
  ASSIGN_OR_RETURN(const v1::Handle handle,
                   connection_->channel().Unary(&Stub::AsyncCreateBuffer, request, patience));
  return Buffer(std::make_shared<Resource>(connection_, handle.value(), size));
}

absl::StatusOr<Timeline> Client::CreateTimeline(const Patience& patience) const {
  v1::CreateTimelineRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), connection_->OpenSession());
  ASSIGN_OR_RETURN(const v1::Handle handle,
                   connection_->channel().Unary(&Stub::AsyncCreateTimeline, request, patience));
  return Timeline(std::make_shared<Resource>(connection_, handle.value()));
}

absl::StatusOr<Queue> Client::CreateQueue(const std::string& device, int32_t priority,
                                          const Patience& patience) const {
  RETURN_IF_ERROR(CheckText({device}));
  ASSIGN_OR_RETURN(const uint64_t handle, connection_->CreateQueue(device, priority, patience));
  return Queue(std::make_shared<Resource>(connection_, handle));
}

}  // namespace shunter::client
