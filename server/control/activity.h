// Asks the workers about their submissions.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/control/supervisor.h"

namespace shunter::control {

struct DeviceActivity {
  std::string device;
  std::shared_ptr<Worker> worker;
  // Why the worker has not said, or OK.
  absl::Status status;
  internal::Activity activity;
};

// One for each device that has a worker, with nothing in it yet.
std::vector<DeviceActivity> ListWorkers(const Supervisor& supervisor);

// Sends `request`, whose reply is an Activity, to each whose status is OK. Blocks until all have
// answered, or for `patience`.
void AskWorkers(internal::Request request, Duration patience, std::vector<DeviceActivity>& devices);

}  // namespace shunter::control
