// The timing behind `./dev bench dispatch`.
//
//   shunter-bench-invoke serve
//     Serves a bare gRPC echo, and prints its address. It ends when its input is closed.
//   shunter-bench-invoke ECHO_ADDRESS DAEMON_ADDRESS MODULE
//     Times that echo and an Invoke of MODULE, which must add 1 to each of 1,024 bytes, and prints
//     the percentiles as JSON.

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <iostream>
#include <limits>

#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "clients/cpp/channel.h"
#include "echo.grpc.pb.h"

namespace shunter::bench {
namespace {

constexpr int64_t kBytes = 1024;
// The two sides take turns, so that a change in the machine's load falls on both.
constexpr int kRounds = 40;
constexpr int kWarmUpRounds = 2;
constexpr int kCallsPerRound = 250;

class EchoService : public Mirror::CallbackService {
  grpc::ServerUnaryReactor* Echo(grpc::CallbackServerContext* context, const Payload* request,
                                 Payload* response) override {
    *response = *request;
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

absl::Status Serve() {
  // As the daemon does.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  EchoService service;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .BuildAndStart();
  if (!server) return absl::UnavailableError("cannot serve the echo");
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  server->Shutdown();
  return absl::OkStatus();
}

// One way of sending bytes and getting an answer, in which each byte has risen by `step`.
struct Contender {
  std::function<absl::StatusOr<std::string>(const std::string&)> call;
  int step = 0;
  std::vector<double> microseconds;

  absl::Status RunRound() {
    for (int i = 0; i < kCallsPerRound; ++i) {
      const std::string sent(kBytes, static_cast<char>(i));
      const Time start = Clock::now();
      ASSIGN_OR_RETURN(const std::string answer, call(sent));
      microseconds.push_back(
          std::chrono::duration<double, std::micro>(Clock::now() - start).count());
      if (answer != std::string(kBytes, static_cast<char>(i + step))) {
        return absl::DataLossError("a call gave the wrong answer");
      }
    }
    return absl::OkStatus();
  }

  std::string Percentiles() {
    std::ranges::sort(microseconds);
    return absl::StrFormat(R"({"p50_us": %.1f, "p99_us": %.1f})",
                           microseconds[microseconds.size() / 2],
                           microseconds[microseconds.size() * 99 / 100]);
  }
};

absl::StatusOr<Contender> Invoker(const std::string& address, const std::string& module) {
  ASSIGN_OR_RETURN(const client::Client daemon, client::Client::Connect(address));
  client::Invocation invocation{
      .module = module, .device = "cpu:0", .inputs = {{"x", client::DataType::kU8, {kBytes}}}};
  const auto call = [=](const std::string& data) mutable -> absl::StatusOr<std::string> {
    invocation.inputs[0].data = std::as_bytes(std::span(data));
    ASSIGN_OR_RETURN(std::vector<client::Tensor> outputs, daemon.Invoke(invocation));
    return std::move(outputs.at(0).data);
  };
  return Contender{.call = call, .step = 1};
}

absl::Status Measure(const std::string& echo_address, const std::string& daemon_address,
                     const std::string& module) {
  ASSIGN_OR_RETURN(const auto channel, client::internal::OpenGrpcChannel(echo_address));
  Mirror::Stub mirror(channel);
  Contender echo{[&](const std::string& data) -> absl::StatusOr<std::string> {
    grpc::ClientContext context;
    Payload request;
    Payload response;
    request.set_data(data);
    const grpc::Status status = mirror.Echo(&context, request, &response);
    if (!status.ok()) return absl::UnavailableError(status.error_message());
    return std::move(*response.mutable_data());
  }};

  // A client on the daemon's machine uses shared memory unless told not to.
  setenv("SHUNTER_TRANSPORT", "grpc", /*overwrite=*/1);
  ASSIGN_OR_RETURN(Contender invoke, Invoker(daemon_address, module));

  for (int round = -kWarmUpRounds; round < kRounds; ++round) {
    for (Contender* contender : {&echo, &invoke}) {
      RETURN_IF_ERROR(contender->RunRound());
      if (round < 0) contender->microseconds.clear();
    }
  }
  // Afterwards, since its session's thread would take part in the gRPC calls above.
  unsetenv("SHUNTER_TRANSPORT");
  ASSIGN_OR_RETURN(Contender local, Invoker(daemon_address, module));
  for (int round = 0; round < kRounds; ++round) RETURN_IF_ERROR(local.RunRound());
  std::cout << absl::StrFormat(R"({"echo": %s, "invoke": %s, "local": %s})", echo.Percentiles(),
                               invoke.Percentiles(), local.Percentiles())
            << '\n';
  return absl::OkStatus();
}

absl::Status Run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 1 && arguments[0] == "serve") return Serve();
  if (arguments.size() == 3) return Measure(arguments[0], arguments[1], arguments[2]);
  return absl::InvalidArgumentError("give either `serve` or ECHO_ADDRESS DAEMON_ADDRESS MODULE");
}

}  // namespace
}  // namespace shunter::bench

int main(int argc, char** argv) {
  const absl::Status status = shunter::bench::Run({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
