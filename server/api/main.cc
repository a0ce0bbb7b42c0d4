// shunterd: the front. It loads no driver and no module's code; its workers do.
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "base/log/log.h"
#include "base/status.h"
#include "server/api/grpc_server.h"
#include "server/api/http_server.h"
#include "server/api/kserve/endpoint.h"
#include "server/api/local_server.h"
#include "server/serving/models.h"

namespace shunter::api {
namespace {

struct Flags {
  std::string listen = "127.0.0.1:8001";
  std::string http = "127.0.0.1:8000";
  std::string socket;
  std::string state_directory;
  std::vector<std::string> model_repositories;
  std::string model_control_mode = "poll";
  std::vector<std::string> initial_models;
  bool allow_system_shared_memory = false;
  bool allow_cuda_shared_memory = false;
  int lease_seconds = 60;
  bool insecure = false;
  std::vector<std::string> devices = {"cpu", "cuda", "vulkan"};
  uint64_t memory_budget = 0;
  bool plain_replay = false;
  std::string debug = "off";
  std::string log_format = "text";
  std::string log_level = "info";
};

const std::map<std::string, log::Level>& LogLevels() {
  static const std::map<std::string, log::Level> kLevels = {{"debug", log::Level::kDebug},
                                                            {"info", log::Level::kInfo},
                                                            {"warning", log::Level::kWarning},
                                                            {"error", log::Level::kError}};
  return kLevels;
}

const std::map<std::string, serving::RepositoryOptions::Mode>& ControlModes() {
  using Mode = serving::RepositoryOptions::Mode;
  static const std::map<std::string, Mode> kModes = {
      {"poll", Mode::kPoll}, {"none", Mode::kNone}, {"explicit", Mode::kExplicit}};
  return kModes;
}

const std::map<std::string, v1::DebugMode>& DebugModes() {
  static const std::map<std::string, v1::DebugMode> kModes = {
      {"off", v1::NO_DEBUGGING}, {"synchronous", v1::SYNCHRONOUS}, {"nans", v1::CHECK_NANS}};
  return kModes;
}

// Gives the complaint, if any. CLI11 would take -1 for the largest size.
std::string RefuseNegative(const std::string& text) {
  return text.find('-') == std::string::npos ? "" : "it cannot be negative";
}

void Declare(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", SHUNTER_VERSION);
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", flags.listen, "Where to serve gRPC; port 0 picks one")
      ->type_name("HOST:PORT");
  app.add_option("--http", flags.http,
                 "Where to serve KServe's REST API, /metrics, /healthz and /readyz")
      ->type_name("HOST:PORT");
  app.add_option("--socket", flags.socket, "Serve on this Unix socket too, and on PATH.local")
      ->type_name("PATH");
  app.add_option("--state-dir", flags.state_directory,
                 "Where modules are kept (default: $XDG_STATE_HOME/shunter)")
      ->type_name("DIR");
  app.add_option("--model-repository", flags.model_repositories,
                 "Serve the models in this folder, laid out as for Triton; may be repeated")
      ->type_name("DIR")
      ->default_str("");
  app.add_option("--model-control-mode", flags.model_control_mode,
                 "Load models as the repository changes (poll), only at the start (none), or when "
                 "asked (explicit)")
      ->check(CLI::IsMember(ControlModes()));
  app.add_option("--load-model", flags.initial_models,
                 "In explicit mode, a model to start with, or * for all; may be repeated")
      ->type_name("NAME")
      ->default_str("");
  app.add_flag("--allow-system-shared-memory", flags.allow_system_shared_memory,
               "Let KServe clients have the daemon read and write any shared memory object that "
               "this user can");
  app.add_flag("--allow-cuda-shared-memory", flags.allow_cuda_shared_memory,
               "Let KServe clients register CUDA memory, which any client can then use");
  app.add_option("--devices", flags.devices,
                 "What to serve: any of cpu, cuda, vulkan and cpu@FIRST-LAST, a device of those "
                 "cores. One that is repeated gets further workers")
      ->delimiter(',');
  app.add_option("--memory-budget", flags.memory_budget,
                 "The most memory to use on each device, such as 64MiB or 8GB; 0 means no limit")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->transform(CLI::Validator(RefuseNegative, ""))
      ->type_name("SIZE");
  app.add_option("--lease", flags.lease_seconds,
                 "How long a client may be silent before its session ends")
      ->type_name("SECONDS")
      ->check(CLI::Range(2, 86400));
  app.add_flag("--insecure", flags.insecure,
               "Allow addresses beyond loopback. Whoever can connect can run code as this user");
  app.add_flag("--plain-replay", flags.plain_replay,
               "Run commands one by one, with no graphs, for debugging");
  app.add_option("--debug", flags.debug,
                 "Run each command of every call alone, so that a failure names it (synchronous), "
                 "and also fail one that writes a NaN (nans)")
      ->check(CLI::IsMember(DebugModes()));
  app.add_option("--log-format", flags.log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", flags.log_level)->check(CLI::IsMember(LogLevels()));
}

absl::StatusOr<std::filesystem::path> FindStateDirectory(const Flags& flags) {
  if (!flags.state_directory.empty()) return flags.state_directory;
  for (const auto& [variable, rest] :
       {std::pair("XDG_STATE_HOME", "shunter"), {"HOME", ".local/state/shunter"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') return std::filesystem::path(value) / rest;
  }
  return absl::InvalidArgumentError("HOME is not set, so give --state-dir");
}

absl::StatusOr<Address> ParseAddress(const char* flag, const std::string& text, bool insecure) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok()) return WithContext(address.status(), flag);
  if (!address->loopback && !insecure) {
    return absl::InvalidArgumentError(
        std::string(flag) + ": " + Quote(text) +
        " is beyond loopback, and whoever can connect can run code as this user; add --insecure to "
        "allow that");
  }
  return *address;
}

absl::StatusOr<serving::RepositoryOptions> ReadRepositoryOptions(const Flags& flags) {
  const serving::RepositoryOptions options = {
      .directories = {flags.model_repositories.begin(), flags.model_repositories.end()},
      .mode = ControlModes().at(flags.model_control_mode),
      .initial = flags.initial_models};
  if (options.initial.empty()) return options;
  if (options.mode != serving::RepositoryOptions::Mode::kExplicit) {
    return absl::InvalidArgumentError("--load-model needs --model-control-mode explicit, not " +
                                      flags.model_control_mode);
  }
  if (options.directories.empty()) {
    return absl::InvalidArgumentError("--load-model needs a --model-repository");
  }
  return options;
}

// False if one of the signals comes first.
bool AwaitModels(const serving::Models& models, const sigset_t& stop_signals) {
  const timespec interval = {.tv_nsec = 5'000'000};
  while (!models.started()) {
    if (sigtimedwait(&stop_signals, nullptr, &interval) > 0) return false;
  }
  return true;
}

// Each module and each connection takes an fd.
void RaiseFileLimit() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

absl::Status Run(const Flags& flags) {
  control::DaemonOptions options = {
      .targets = flags.devices,
      .plain_replay = flags.plain_replay,
      .debug = DebugModes().at(flags.debug),
      .memory_budget = flags.memory_budget,
      .log_format = flags.log_format == "json" ? log::Format::kJson : log::Format::kText,
      .log_level = LogLevels().at(flags.log_level)};
  log::Configure("shunterd", options.log_format, options.log_level);
  ASSIGN_OR_RETURN(options.state_directory, FindStateDirectory(flags));
  ASSIGN_OR_RETURN(Address grpc_address, ParseAddress("--listen", flags.listen, flags.insecure));
  ASSIGN_OR_RETURN(Address http_address, ParseAddress("--http", flags.http, flags.insecure));
  ASSIGN_OR_RETURN(serving::RepositoryOptions repository, ReadRepositoryOptions(flags));

  // Blocked before any thread starts, so that only sigwait sees them.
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
  RaiseFileLimit();

  ASSIGN_OR_RETURN(const auto daemon, control::Daemon::Start(options));
  // Checked only now, since it may be inside the state directory.
  std::filesystem::path socket;
  if (!flags.socket.empty()) {
    socket = std::filesystem::absolute(flags.socket);
    RETURN_IF_ERROR(WithContext(CheckSocketPath(socket), "--socket"));
  }
  serving::Models models(*daemon);
  kserve::Endpoint endpoint(*daemon, models,
                            {.allow_system_shared_memory = flags.allow_system_shared_memory,
                             .allow_cuda_shared_memory = flags.allow_cuda_shared_memory,
                             .log_level = options.log_level});
  HttpServer http(*daemon, endpoint);
  LocalServer local(*daemon);
  std::optional<GrpcServer> grpc;
  // However this returns, the work ends before the servers that wait for it are destroyed.
  const absl::Cleanup stop = [&] {
    models.Stop();
    daemon->Stop();
  };
  RETURN_IF_ERROR(models.Start(std::move(repository)));
  RETURN_IF_ERROR(http.Start(http_address));
  RETURN_IF_ERROR(local.Start(socket));
  grpc.emplace(*daemon, endpoint, local.name());
  RETURN_IF_ERROR(grpc->Start(grpc_address, socket, std::chrono::seconds(flags.lease_seconds)));

  const std::string addresses =
      "grpc=" + grpc_address.ToString() + " http=" + http_address.ToString();
  log::Info("serving " + addresses);
  if (AwaitModels(models, stop_signals)) {
    std::cout << "shunterd ready " << addresses << '\n' << std::flush;
    int received = 0;
    sigwait(&stop_signals, &received);
  }
  log::Info("stopping");
  return absl::OkStatus();
}

}  // namespace
}  // namespace shunter::api

int main(int argc, char** argv) {
  CLI::App app("Owns this machine's GPUs and NUMA nodes, and runs compiled modules on them.",
               "shunterd");
  shunter::api::Flags flags;
  shunter::api::Declare(app, flags);
  CLI11_PARSE(app, argc, argv);
  const absl::Status status = shunter::api::Run(flags);
  if (status.ok()) return EXIT_SUCCESS;
  shunter::log::Error(std::string(status.message()));
  return EXIT_FAILURE;
}
