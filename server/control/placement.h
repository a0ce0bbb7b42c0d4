// Chooses devices for modules and calls that name none. The policies are PlanSpread and
// ipc::ChooseReplica; this takes their snapshots and acts on their answers. Thread-safe.
#pragma once

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "server/control/stored_module.h"
#include "server/control/supervisor.h"

namespace shunter::control {

using Devices = absl::InlinedVector<Device*, 8>;

// Where to load it.
absl::StatusOr<Device*> FindHome(const Supervisor& supervisor, const StoredModule& module);

// Where its calls may go: one device or more. If they are all busy it may start another replica.
absl::StatusOr<Devices> FindReplicas(const Supervisor& supervisor, StoredModule& module);

// One of those. Hold `claim` until the call has ended.
absl::StatusOr<Device*> PlaceCall(const Supervisor& supervisor, StoredModule& module,
                                  ipc::LoadBoard::Claim& claim);

}  // namespace shunter::control
