// One look at a daemon's devices and modules, from which its metrics and its overview are written.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/ipc/tally.h"
#include "server/control/catalog.h"
#include "server/control/device.h"

namespace shunter::control {

struct Services;

struct DeviceSurvey {
  // Null if it is not there, or is not counted.
  const ipc::ModuleTally* Find(const StoredModule& module) const;

  const Device* device = nullptr;
  bool ready = false;
  uint64_t buffer_bytes = 0;
  uint64_t staging_bytes = 0;
  uint64_t unanswered = 0;
  uint64_t quarantined = 0;
  // Null if workers keep none. Its figures go on changing.
  const ipc::Tally* tally = nullptr;
  absl::flat_hash_map<uint64_t, const ipc::ModuleTally*> modules;
};

struct Survey {
  static Survey Take(const Services& services);

  std::vector<DeviceSurvey> devices;
  // Those that have a name come first, in its order.
  std::vector<Catalog::Listed> modules;
};

}  // namespace shunter::control
