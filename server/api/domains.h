#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/api/access/gate.h"
#include "server/api/kserve/endpoint.h"
#include "server/api/plan.h"
#include "server/control/daemon.h"
#include "server/serving/models.h"

namespace shunter::api {

// The trust domains. Each is a whole daemon, with workers, a store and models of its own.
// Thread-safe after Start. It must outlive the servers.
class Domains {
 public:
  ~Domains();

  // The models go on loading after it returns.
  absl::Status Start(const Plan& plan);
  // Whether each model has been tried.
  bool started() const;

  // The way in for every call.
  Gate& gate() { return *gate_; }
  // For the local socket, where a session's token is the proof.
  absl::StatusOr<std::pair<control::Daemon*, std::shared_ptr<control::Session>>> FindSession(
      const std::string& token) const;

  // Whether all are.
  bool ready() const;
  // Tells `listener` of readiness now, and after each change until it is replaced.
  void ListenForReadiness(std::function<void(bool)> listener);
  std::string RenderMetrics();

  // Drains them all at once. `hurry` is asked again and again meanwhile, and should block briefly.
  void Stop(const std::function<bool()>& hurry);

 private:
  struct Domain {
    std::string name;
    std::unique_ptr<control::Daemon> daemon;
    std::optional<serving::Models> models;
    // By tenant.
    std::deque<kserve::Endpoint> endpoints;
    // As last reported.
    bool ready = false;
  };

  absl::Status StartOne(const Plan::Domain& plan, kserve::EndpointOptions options);
  void ReportLocked();

  const std::shared_ptr<control::GpuWatch> gpus_ = std::make_shared<control::GpuWatch>();
  std::deque<Domain> domains_;
  std::optional<Gate> gate_;
  std::mutex mutex_;
  std::function<void(bool)> listener_;
};

}  // namespace shunter::api
