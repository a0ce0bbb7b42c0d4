#include "server/api/plan.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>

#include "base/log/log.h"
#include "base/status.h"

namespace shunter::api {
namespace {

log::Format LogFormatOf(const Settings& settings) {
  return settings.log_format == "json" ? log::Format::kJson : log::Format::kText;
}

log::Level LogLevelOf(const Settings& settings) {
  const std::map<std::string, log::Level> levels = {{"debug", log::Level::kDebug},
                                                    {"info", log::Level::kInfo},
                                                    {"warning", log::Level::kWarning},
                                                    {"error", log::Level::kError}};
  return levels.at(settings.log_level);
}

Duration FromSeconds(double seconds) {
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

absl::StatusOr<std::filesystem::path> FindStateDirectory(const Settings& settings) {
  if (!settings.state_directory.empty()) return settings.state_directory;
  for (const auto& [variable, rest] :
       {std::pair("XDG_STATE_HOME", "shunter"), {"HOME", ".local/state/shunter"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') return std::filesystem::path(value) / rest;
  }
  return absl::InvalidArgumentError("HOME is not set, so give --state-dir");
}

absl::StatusOr<Address> PlanAddress(const Settings& settings, const char* key,
                                    const std::string& text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok()) return WithContext(address.status(), settings.origins.Of(key));
  const bool guarded = !settings.credentials.empty();
  if (address->loopback || settings.insecure || (guarded && !settings.tls_certificate.empty())) {
    return *address;
  }
  return absl::InvalidArgumentError(
      settings.origins.Of(key) + ": " + Quote(text) + " is beyond loopback, " +
      (guarded ? "and tokens would travel unencrypted; configure TLS"
               : "and whoever can connect can run code here; configure credentials and TLS") +
      ", or add --insecure to allow that");
}

absl::StatusOr<std::unique_ptr<TlsFiles>> PlanTls(const Settings& settings) {
  const TlsFiles::Paths paths = {{settings.tls_certificate, settings.origins.Of("tls-certificate")},
                                 {settings.tls_key, settings.origins.Of("tls-key")},
                                 {settings.tls_client_ca, settings.origins.Of("tls-client-ca")}};
  const bool whole = !paths.certificate.path.empty() && !paths.key.path.empty();
  for (const TlsFiles::File& file : {paths.certificate, paths.key, paths.client_ca}) {
    if (whole || file.path.empty()) continue;
    return absl::InvalidArgumentError(file.setting +
                                      ": TLS needs both tls-certificate and tls-key");
  }
  if (!whole) return nullptr;
  if (!paths.client_ca.path.empty() && settings.credentials.empty()) {
    return absl::InvalidArgumentError(
        paths.client_ca.setting +
        ": with no [[credentials]], clients would be let in without a certificate");
  }
  return TlsFiles::Open(paths);
}

absl::StatusOr<serving::RepositoryOptions> PlanRepository(const DomainSettings& domain,
                                                          bool must_exist) {
  using Mode = serving::RepositoryOptions::Mode;
  const std::map<std::string, Mode> modes = {
      {"poll", Mode::kPoll}, {"none", Mode::kNone}, {"explicit", Mode::kExplicit}};
  const serving::RepositoryOptions options = {
      .directories = {domain.model_repositories.begin(), domain.model_repositories.end()},
      .mode = modes.at(domain.model_control_mode),
      .initial = domain.initial_models};
  for (const std::filesystem::path& directory : options.directories) {
    if (std::error_code ignored; must_exist && !std::filesystem::is_directory(directory, ignored)) {
      return absl::InvalidArgumentError(domain.origins.Of("model-repository") + ": " +
                                        Quote(directory.native()) + " is not a folder");
    }
  }
  if (options.initial.empty()) return options;
  const std::string subject = domain.origins.Of("load-model");
  if (options.mode != Mode::kExplicit) {
    return absl::InvalidArgumentError(subject + " needs --model-control-mode explicit, not " +
                                      domain.model_control_mode);
  }
  if (options.directories.empty()) {
    return absl::InvalidArgumentError(subject + " needs a --model-repository");
  }
  return options;
}

// All that the domains have in common.
absl::StatusOr<control::DaemonOptions> PlanDaemon(const Settings& settings) {
  const std::map<std::string, v1::DebugMode> modes = {
      {"off", v1::NO_DEBUGGING}, {"synchronous", v1::SYNCHRONOUS}, {"nans", v1::CHECK_NANS}};
  control::DaemonOptions options;
  ASSIGN_OR_RETURN(options.state_directory, FindStateDirectory(settings));
  options.plain_replay = settings.plain_replay;
  options.debug = modes.at(settings.debug);
  options.no_priorities = settings.no_priorities;
  options.no_worker_metrics = settings.no_worker_metrics;
  options.reserved_percent = settings.reserved_percent;
  options.max_unfinished = settings.max_unfinished;
  options.no_sandbox = settings.no_sandbox;
  options.watchdog = FromSeconds(settings.watchdog_seconds);
  options.drain = FromSeconds(settings.drain_seconds);
  options.log_format = LogFormatOf(settings);
  options.log_level = LogLevelOf(settings);
  for (const std::string& path : settings.readable_paths) {
    if (access(path.c_str(), R_OK) != 0) {
      const int error = errno;
      return SystemError(settings.origins.Of("sandbox-read") + ": cannot read " + Quote(path),
                         error);
    }
    options.readable_paths.push_back(std::filesystem::absolute(path));
  }
  return options;
}

absl::StatusOr<Plan::Domain> PlanDomain(const DomainSettings& domain,
                                        control::DaemonOptions options, bool only_checking) {
  for (const std::string& entry : domain.devices) {
    RETURN_IF_ERROR(WithContext(control::Supervisor::CheckEntry(entry),
                                domain.origins.Of("devices") + " " + Quote(entry)));
  }
  if (!domain.name.empty()) options.state_directory /= "domains/" + domain.name;
  options.domain = domain.name;
  options.targets = domain.devices;
  options.memory_budget = domain.memory_budget;
  options.tenants = domain.tenants;
  const bool in_file = domain.origins.in_file.contains("model-repository");
  ASSIGN_OR_RETURN(auto repository, PlanRepository(domain, in_file || only_checking));
  return Plan::Domain{std::move(options), std::move(repository)};
}

bool LiesIn(const std::filesystem::path& path, const std::filesystem::path& folder) {
  std::error_code ignored;
  const std::filesystem::path relative = std::filesystem::relative(path, folder, ignored);
  return !relative.empty() && *relative.begin() != "..";
}

void WarnOfExposure(const Settings& settings, const control::DaemonOptions& options) {
  if (settings.credentials.empty()) return;
  if (settings.allow_system_shared_memory) {
    log::Warning("--allow-system-shared-memory lets each tenant reach the others' shared memory");
  }
  if (settings.no_sandbox) {
    return log::Warning("--no-sandbox lets any module read this daemon's keys, tokens and state");
  }
  std::vector<std::filesystem::path> secrets = {settings.token_files.begin(),
                                                settings.token_files.end()};
  secrets.push_back(options.state_directory);
  if (!settings.tls_key.empty()) secrets.emplace_back(settings.tls_key);
  // Of the system's folders that the sandbox leaves open, only this is a likely home for a secret.
  std::vector<std::filesystem::path> readable = options.readable_paths;
  readable.emplace_back("/usr");
  for (const std::filesystem::path& secret : secrets) {
    for (const std::filesystem::path& folder : readable) {
      if (!LiesIn(secret, folder)) continue;
      log::Warning("any module can read " + Quote(secret.native()) + ", since workers may read " +
                   Quote(folder.native()));
    }
  }
}

}  // namespace

absl::StatusOr<Plan> Plan::Make(const Settings& settings) {
  Plan plan = {.credentials = settings.credentials,
               .endpoint = {.allow_system_shared_memory = settings.allow_system_shared_memory,
                            .allow_cuda_shared_memory = settings.allow_cuda_shared_memory,
                            .log_level = LogLevelOf(settings)}};
  ASSIGN_OR_RETURN(plan.tls, PlanTls(settings));
  ASSIGN_OR_RETURN(plan.grpc, PlanAddress(settings, "listen", settings.listen));
  ASSIGN_OR_RETURN(plan.http, PlanAddress(settings, "http", settings.http));
  if (!settings.socket.empty()) {
    plan.socket = std::filesystem::absolute(settings.socket);
    RETURN_IF_ERROR(WithContext(CheckSocketLength(plan.socket), settings.origins.Of("socket")));
  }
  ASSIGN_OR_RETURN(const control::DaemonOptions common, PlanDaemon(settings));
  for (const DomainSettings& domain : settings.domains) {
    ASSIGN_OR_RETURN(plan.domains.emplace_back(),
                     PlanDomain(domain, common, settings.check_config));
  }
  WarnOfExposure(settings, common);
  return plan;
}

void ConfigureLog(const Settings& settings) {
  log::Configure("shunterd", LogFormatOf(settings), LogLevelOf(settings));
}

}  // namespace shunter::api
