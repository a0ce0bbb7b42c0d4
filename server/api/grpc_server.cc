#include "server/api/grpc_server.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/server_posix.h>

#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/api/kserve/grpc_service.h"
#include "server/api/native_service.h"
#include "server/api/reflection_guard.h"
#include "server/control/limits.h"

namespace shunter::api {
namespace {

void CaptureLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* event) {
    // Any stranger can make a handshake fail as often as it likes.
    const bool serious = event->severity == GPR_LOG_SEVERITY_ERROR &&
                         !std::string_view(event->message).starts_with("Handshake failed");
    log::Write(serious ? log::Level::kWarning : log::Level::kDebug,
               std::string("gRPC: ") + event->message);
  });
  // It logs each malformed request, which any client can send as fast as it likes.
  google::protobuf::SetLogHandler([](auto level, const char*, int, const std::string& message) {
    const bool fatal = level == google::protobuf::LOGLEVEL_FATAL;
    log::Write(fatal ? log::Level::kError : log::Level::kDebug, "Protobuf: " + message);
  });
}

void Configure(grpc::ServerBuilder& builder, std::chrono::milliseconds lease) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(control::kMaxMessageBytes));
  // Or two daemons could share a port, and each get half of a client's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // A client whose machine has vanished loses its session within the lease.
  const int half = static_cast<int>(lease.count() / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, half);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, half);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

}  // namespace

GrpcServer::GrpcServer(Domains& domains, TlsFiles* tls) : domains_(domains), tls_(tls) {}

GrpcServer::~GrpcServer() {
  domains_.ListenForReadiness(nullptr);
  listener_.reset();
  // Time for the answers already given to reach their clients.
  if (server_) server_->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(250));
}

absl::Status GrpcServer::Start(Address& address, const std::filesystem::path& socket,
                               const std::string& local_socket, std::chrono::seconds lease) {
  CaptureLibraryLogs();
  // Debian's Abseil has this debugging aid on, and gRPC's every lock then takes a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder, lease);
  Gate& gate = domains_.gate();
  native_ = MakeNativeService(gate, local_socket);
  kserve_ = kserve::MakeGrpcService(gate);
  builder.RegisterService(native_.get());
  builder.RegisterService(kserve_.get());
  GuardReflection(builder, gate);
  const std::string where = address.ToString();
  credentials_ = tls_ != nullptr ? tls_->ForGrpc() : grpc::InsecureServerCredentials();
  builder.AddListeningPort(where, credentials_, &address.port);
  server_ = builder.BuildAndStart();
  if (!server_) return absl::UnavailableError("cannot serve gRPC on " + where);
  if (!socket.empty()) {
    auto adopt = [this, quiet_until = Time()](UniqueFd accepted) mutable {
      absl::StatusOr<UniqueFd> adopted = domains_.gate().AdoptPeer(std::move(accepted));
      if (adopted.ok()) return grpc::AddInsecureChannelFromFd(server_.get(), adopted->release());
      // Anybody can cause this, and must not fill the log.
      if (Clock::now() < quiet_until) return;
      quiet_until = Clock::now() + std::chrono::seconds(10);
      log::Warning(std::string(adopted.status().message()));
    };
    RETURN_IF_ERROR(listener_.emplace().Start(socket, gate.socket_mode(), adopt));
  }
  domains_.ListenForReadiness([health = server_->GetHealthCheckService()](bool ready) {
    health->SetServingStatus("", ready);
    health->SetServingStatus("shunter.v1.Shunter", ready);
    health->SetServingStatus("inference.GRPCInferenceService", ready);
  });
  return absl::OkStatus();
}

}  // namespace shunter::api
