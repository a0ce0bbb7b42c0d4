#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/access/tls.h"
#include "server/api/address.h"
#include "server/api/config/settings.h"
#include "server/api/kserve/endpoint.h"
#include "server/control/daemon.h"
#include "server/serving/models.h"

namespace shunter::api {

// The settings, checked against each other and in the form that the parts take.
struct Plan {
  struct Domain {
    control::DaemonOptions daemon;
    serving::RepositoryOptions repository;
  };

  // It binds nothing and writes nothing, so it can run beside a daemon of the same settings.
  static absl::StatusOr<Plan> Make(const Settings& settings);

  Address grpc;
  Address http;
  // Empty for none.
  std::filesystem::path socket;
  // Null for none.
  std::unique_ptr<TlsFiles> tls;
  std::vector<Credential> credentials;
  std::vector<Domain> domains;
  kserve::EndpointOptions endpoint;
};

void ConfigureLog(const Settings& settings);

}  // namespace shunter::api
