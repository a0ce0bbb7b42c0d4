#include "server/api/config/flags.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "server/control/limits.h"

namespace shunter::api {
namespace {

constexpr uint32_t kLargestCount = 1'000'000'000;

// CLI11 would read it as octal.
bool HasLeadingZero(const std::string& text) {
  return text.size() > 1 && text[0] == '0' && absl::ascii_isdigit(text[1]);
}

// CLI11's own lets a NaN through.
CLI::Validator Between(int64_t least, int64_t most) {
  const auto complain = [=](const std::string& text) -> std::string {
    if (HasLeadingZero(text)) return "it cannot start with a 0";
    double value = 0;
    const bool fits = absl::SimpleAtod(text, &value) && value >= static_cast<double>(least) &&
                      value <= static_cast<double>(most);
    return fits ? "" : absl::StrCat(text, " is not a number from ", least, " to ", most);
  };
  return {complain, ""};
}

// Gives the complaint, if any. CLI11 would take -1 for the largest size, and a bare unit for 0.
std::string CheckWholeSize(const std::string& text) {
  if (text.starts_with('-')) return "it cannot be negative";
  if (HasLeadingZero(text)) return "it cannot start with a 0";
  const auto unit = std::ranges::find_if_not(text, absl::ascii_isdigit);
  const auto in_unit = [](char one) { return one == ' ' || absl::ascii_isalpha(one); };
  if (unit != text.begin() && std::all_of(unit, text.end(), in_unit)) return "";
  return "it must be a whole number, with or without a unit, such as 1536MiB";
}

void AddSize(CLI::App& app, const char* name, uint64_t& bytes, const char* help = "") {
  app.add_option(name, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->transform(CLI::Validator(CheckWholeSize, ""))
      ->type_name("SIZE");
}

void DeclareAccess(CLI::App& app, Settings& settings) {
  app.add_option("--listen", settings.listen, "Where to serve gRPC; port 0 picks one")
      ->type_name("HOST:PORT");
  app.add_option("--http", settings.http,
                 "Where to serve KServe's REST API, /status, /metrics, /healthz and /readyz")
      ->type_name("HOST:PORT");
  app.add_option("--socket", settings.socket, "Serve on this Unix socket too, and on PATH.local")
      ->type_name("PATH");
  app.add_option("--tls-certificate", settings.tls_certificate,
                 "Serve gRPC and HTTP over TLS, with this chain in PEM")
      ->type_name("FILE");
  app.add_option("--tls-key", settings.tls_key, "The certificate's key, in PEM")->type_name("FILE");
  app.add_option("--tls-client-ca", settings.tls_client_ca,
                 "The authorities that sign clients' certificates, in PEM")
      ->type_name("FILE");
  app.add_flag("--insecure", settings.insecure,
               "Allow addresses beyond loopback without both TLS and credentials. With no "
               "credentials, whoever can connect can run code here");
  app.add_flag("--allow-system-shared-memory", settings.allow_system_shared_memory,
               "Let KServe clients have the daemon read and write any shared memory object that "
               "this user can");
  app.add_flag("--allow-cuda-shared-memory", settings.allow_cuda_shared_memory,
               "Let KServe clients register CUDA memory, which their whole tenant can then use");
  app.add_option("--lease", settings.lease_seconds,
                 "How long a client may be silent before its session ends")
      ->type_name("SECONDS")
      ->check(Between(2, 86400));
}

void DeclareWorkers(CLI::App& app, Settings& settings) {
  app.add_flag("--no-priorities", settings.no_priorities,
               "Issue work as it becomes ready, whatever its priority or tenant");
  app.add_flag("--no-worker-metrics", settings.no_worker_metrics,
               "Have workers count and time nothing, so as to measure what that costs");
  app.add_option("--reserve", settings.reserved_percent,
                 "The share of a GPU's multiprocessors to keep for priorities above 0")
      ->type_name("PERCENT")
      ->check(Between(0, 90));
  app.add_option("--max-unfinished", settings.max_unfinished,
                 "The most unfinished submissions on each device; 0 means 1048576")
      ->type_name("N")
      ->check(Between(0, kLargestCount));
  app.add_option("--watchdog", settings.watchdog_seconds,
                 "Replace a worker once a piece of its work has run this long; 0 means never")
      ->type_name("SECONDS")
      ->check(Between(0, 86400));
  app.add_option("--drain", settings.drain_seconds, "How long accepted work may go on at a stop")
      ->type_name("SECONDS")
      ->check(Between(0, 86400));
  app.add_flag("--no-sandbox", settings.no_sandbox, "Run workers without seccomp and Landlock");
  app.add_option("--sandbox-read", settings.readable_paths,
                 "A further file or folder that workers may read; may be repeated")
      ->type_name("PATH")
      ->default_str("");
  app.add_flag("--plain-replay", settings.plain_replay,
               "Run commands one by one, with no graphs, for debugging");
  app.add_option("--debug", settings.debug,
                 "Run each command of every call alone, so that a failure names it (synchronous), "
                 "and also fail one that writes a NaN (nans)")
      ->check(CLI::IsMember({"off", "synchronous", "nans"}));
}

}  // namespace

void DeclareCommandLineOnly(CLI::App& app, Settings& settings) {
  app.set_version_flag("--version", SHUNTER_VERSION);
  app.option_defaults()->always_capture_default();
  app.add_option("--config", settings.config, "Settings in TOML, which flags override")
      ->type_name("FILE")
      ->check([](const std::string& path) { return path.empty() ? "it is empty" : ""; });
  app.add_flag("--check-config", settings.check_config,
               "Check the settings and the files that they name, and exit");
}

void DeclareDaemon(CLI::App& app, Settings& settings) {
  DeclareAccess(app, settings);
  app.add_option("--state-dir", settings.state_directory,
                 "Where modules are kept (default: $XDG_STATE_HOME/shunter)")
      ->type_name("DIR");
  DeclareWorkers(app, settings);
  app.add_option("--log-format", settings.log_format)->check(CLI::IsMember({"text", "json"}));
  app.add_option("--log-level", settings.log_level)
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
}

void DeclareDomain(CLI::App& app, DomainSettings& domain) {
  app.add_option("--devices", domain.devices,
                 "What to serve: any of cpu, cuda, vulkan and cpu@FIRST-LAST, a device of those "
                 "cores. One that is repeated gets further workers")
      ->delimiter(',');
  AddSize(app, "--memory-budget", domain.memory_budget,
          "The most memory to use on each device, such as 64MiB or 8GB; 0 means no limit");
  app.add_option("--model-repository", domain.model_repositories,
                 "Serve the models in this folder, laid out as for Triton; may be repeated")
      ->type_name("DIR")
      ->default_str("");
  app.add_option("--model-control-mode", domain.model_control_mode,
                 "Load models as the repository changes (poll), only at the start (none), or when "
                 "asked (explicit)")
      ->check(CLI::IsMember({"poll", "none", "explicit"}));
  app.add_option("--load-model", domain.initial_models,
                 "In explicit mode, a model to start with, or * for all; may be repeated")
      ->type_name("NAME")
      ->default_str("");
}

void DeclareTenant(CLI::App& app, control::TenantSettings& tenant) {
  app.add_option("--weight", tenant.weight)->type_name("N")->check(Between(1, 10'000));
  app.add_option("--max-priority", tenant.max_priority)
      ->type_name("N")
      ->check(Between(0, control::kMaxPriority));
  app.add_option("--max-unfinished", tenant.max_unfinished)
      ->type_name("N")
      ->check(Between(0, kLargestCount));
  app.add_option("--max-sessions", tenant.max_sessions)
      ->type_name("N")
      ->check(Between(0, kLargestCount));
  AddSize(app, "--memory", tenant.memory_bytes);
  AddSize(app, "--module-storage", tenant.module_bytes);
}

}  // namespace shunter::api
