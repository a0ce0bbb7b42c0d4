// All that the daemon has been told, by its flags and its configuration file.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/access/credential.h"
#include "server/control/tenant.h"

namespace shunter::api {

// Where each setting came from.
struct Origins {
  // For an error: `FILE:LINE: key`, or `--key`.
  std::string Of(const std::string& key) const {
    const auto found = in_file.find(key);
    return found == in_file.end() ? "--" + key : found->second;
  }

  std::map<std::string, std::string> in_file;
};

struct DomainSettings {
  // Empty for the default domain.
  std::string name;
  std::vector<std::string> devices = {"cpu", "cuda", "vulkan"};
  uint64_t memory_budget = 0;
  std::vector<std::string> model_repositories;
  std::string model_control_mode = "poll";
  std::vector<std::string> initial_models;
  // The first is "default", which also stands for the daemon's own work, such as warm-ups.
  std::vector<control::TenantSettings> tenants = {control::TenantSettings()};
  Origins origins;
};

struct Settings {
  std::string config;
  bool check_config = false;
  std::string listen = "127.0.0.1:8001";
  std::string http = "127.0.0.1:8000";
  std::string socket;
  std::string state_directory;
  bool allow_system_shared_memory = false;
  bool allow_cuda_shared_memory = false;
  int lease_seconds = 60;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_client_ca;
  bool insecure = false;
  bool no_priorities = false;
  bool no_worker_metrics = false;
  uint32_t reserved_percent = 0;
  uint32_t max_unfinished = 0;
  double watchdog_seconds = 60;
  double drain_seconds = 5;
  bool no_sandbox = false;
  std::vector<std::string> readable_paths;
  bool plain_replay = false;
  std::string debug = "off";
  std::string log_format = "text";
  std::string log_level = "info";
  Origins origins;

  // Those to start, of which there is at least one. Each credential's tenant is in one of them.
  std::vector<DomainSettings> domains;
  std::vector<Credential> credentials;
  // Those that hold tokens.
  std::set<std::string> token_files;
};

// Gives an exit code instead if it has printed help, the version or a complaint about the flags.
// Each setting has been checked by itself, but for those that name addresses, devices or files.
absl::StatusOr<std::variant<Settings, int>> ReadSettings(int argc, char** argv);

}  // namespace shunter::api
