// shunterd: the front. It loads no driver and no module's code; its workers do.
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/api/domains.h"
#include "server/api/grpc_server.h"
#include "server/api/http_server.h"
#include "server/api/local_server.h"

namespace shunter::api {
namespace {

// Call it before any thread starts, so that only a wait for the result sees those signals.
sigset_t TakeOverSignals() {
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  // A file size limit should fail an upload, not end the daemon.
  std::signal(SIGXFSZ, SIG_IGN);
  // A parent that ignores this would have the workers reaped before their ends can be read.
  std::signal(SIGCHLD, SIG_DFL);
  return stop_signals;
}

bool ComesSoon(const sigset_t& signals) {
  const timespec interval = {.tv_nsec = 5'000'000};
  return sigtimedwait(&signals, nullptr, &interval) > 0;
}

// Each module and each connection takes an fd.
void RaiseFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

void ServeUntilSignalled(const Domains& domains, const Plan& plan, const sigset_t& stop_signals) {
  const std::string addresses = "grpc=" + plan.grpc.ToString() + " http=" + plan.http.ToString();
  log::Info("serving " + addresses);
  while (!domains.started()) {
    if (ComesSoon(stop_signals)) return;
  }
  std::cout << "shunterd ready " << addresses << '\n' << std::flush;
  int received = 0;
  sigwait(&stop_signals, &received);
}

absl::Status Run(const Settings& settings) {
  ASSIGN_OR_RETURN(Plan plan, Plan::Make(settings));
  if (settings.check_config) {
    std::cout << "the configuration is valid\n";
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(WithContext(plan.grpc.CheckFree(), settings.origins.Of("listen")));
  RETURN_IF_ERROR(WithContext(plan.http.CheckFree(), settings.origins.Of("http")));
  const sigset_t stop_signals = TakeOverSignals();
  RaiseFileLimit();

  Domains domains;
  HttpServer http(domains, plan.tls.get());
  LocalServer local(domains);
  GrpcServer grpc(domains, plan.tls.get());
  // However this returns, the work ends before the servers that wait for it are destroyed.
  const absl::Cleanup stop = [&] { domains.Stop([&] { return ComesSoon(stop_signals); }); };
  RETURN_IF_ERROR(domains.Start(plan));
  // Checked only now, since it may be inside the state directory.
  if (!plan.socket.empty()) {
    RETURN_IF_ERROR(WithContext(CheckSocketPath(plan.socket), settings.origins.Of("socket")));
  }
  RETURN_IF_ERROR(http.Start(plan.http));
  RETURN_IF_ERROR(local.Start(plan.socket));
  RETURN_IF_ERROR(grpc.Start(plan.grpc, plan.socket, local.name(),
                             std::chrono::seconds(settings.lease_seconds)));
  ServeUntilSignalled(domains, plan, stop_signals);
  log::Info("stopping");
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  const auto read = ReadSettings(argc, argv);
  if (read.ok() && std::holds_alternative<int>(*read)) return std::get<int>(*read);
  ConfigureLog(read.ok() ? std::get<Settings>(*read) : Settings());
  const absl::Status status = read.ok() ? Run(std::get<Settings>(*read)) : read.status();
  if (status.ok()) return EXIT_SUCCESS;
  log::Error(std::string(status.message()));
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace shunter::api

int main(int argc, char** argv) { return shunter::api::Main(argc, argv); }
