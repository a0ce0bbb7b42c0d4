#include "server/control/placement.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status.h"

namespace shunter::control {
namespace {

// The devices of one kind that have a worker and admit a module. All three lists are in the same
// order.
struct Snapshot {
  Devices devices;
  absl::InlinedVector<std::shared_ptr<Worker>, 8> workers;
  absl::InlinedVector<Peer, 8> peers;
};

// Nobody has asked for a replica, so it leaves half of the memory for what they do ask for.
bool HasRoom(const Snapshot& snapshot, const Device& device, uint64_t bytes) {
  for (size_t index = 0; index < snapshot.devices.size(); ++index) {
    // CPU devices can share a node, or one cgroup's limit.
    if (device.target() != "cpu" &&
        snapshot.devices[index]->description().uuid() != device.description().uuid())
      continue;
    bytes += snapshot.workers[index]->module_bytes + snapshot.workers[index]->buffer_bytes;
  }
  return bytes <= device.description().memory_bytes() / 2;
}

Snapshot TakeSnapshot(const Supervisor& supervisor, const Device& first,
                      const StoredModule& module) {
  Snapshot snapshot;
  for (const auto& device : supervisor.devices()) {
    if (!device->SameKindAs(first) || !device->CanRun(module.file())) continue;
    absl::StatusOr<Link> link = device->link();
    if (!link.ok() || !device->CheckAdmits(module).ok()) continue;
    snapshot.devices.push_back(device.get());
    snapshot.workers.push_back(std::move(link->worker));
  }
  for (size_t index = 0; index < snapshot.devices.size(); ++index) {
    const Device& device = *snapshot.devices[index];
    const Presence presence = module.PresenceOn(*snapshot.workers[index]);
    // Another model of GPU may be an integrated one, and many times slower.
    const bool alike = device.target() == "cpu" ||
                       device.description().description() == first.description().description();
    snapshot.peers.push_back({presence, supervisor.board().LoadOf(device.slot()),
                              presence == Presence::kAbsent && alike &&
                                  HasRoom(snapshot, device, module.file().size())});
  }
  return snapshot;
}

void StartReplica(StoredModule& module, const std::shared_ptr<Worker>& worker) {
  const auto report = [id = module.file().id(),
                       device = worker->device()](const absl::Status& status) {
    if (status.ok()) return log::Info(absl::StrCat("module ", id, " has spread to ", device));
    log::Warning(absl::StrCat("module ", id, " cannot spread: ", status.message()));
  };
  // This fails only if the worker is going, which is reported.
  module.PlaceOn(worker, report).IgnoreError();
}

}  // namespace

absl::StatusOr<Device*> FindHome(const Supervisor& supervisor, const StoredModule& module) {
  ASSIGN_OR_RETURN(Device* const first, supervisor.FindFirstFor(module.file()));
  const Snapshot snapshot = TakeSnapshot(supervisor, *first, module);
  const Spread spread = PlanSpread(snapshot.peers);
  return spread.callable.empty() ? first : snapshot.devices[spread.callable.front()];
}

absl::StatusOr<Devices> FindReplicas(const Supervisor& supervisor, StoredModule& module) {
  Devices found;
  if (module.confined()) {
    for (const auto& device : supervisor.devices()) {
      if (module.instances().contains(device->name())) found.push_back(device.get());
    }
    const auto refuses = [&](const Device* device) { return !device->CheckAdmits(module).ok(); };
    if (!std::ranges::all_of(found, refuses)) {
      found.erase(std::remove_if(found.begin(), found.end(), refuses), found.end());
    }
    return found;
  }
  ASSIGN_OR_RETURN(Device* const first, supervisor.FindFirstFor(module.file()));
  if (!supervisor.HasPeer(*first)) return Devices{first};
  const Snapshot snapshot = TakeSnapshot(supervisor, *first, module);
  const Spread spread = PlanSpread(snapshot.peers);
  if (spread.grow) StartReplica(module, snapshot.workers[*spread.grow]);
  for (const size_t index : spread.callable) found.push_back(snapshot.devices[index]);
  if (found.empty()) found.push_back(first);
  return found;
}

absl::StatusOr<Device*> PlaceCall(const Supervisor& supervisor, StoredModule& module,
                                  ipc::LoadBoard::Claim& claim) {
  ASSIGN_OR_RETURN(const Devices devices, FindReplicas(supervisor, module));
  if (devices.size() == 1 && !supervisor.HasPeer(*devices[0])) return devices[0];
  absl::InlinedVector<ipc::Replica, 8> replicas;
  for (const Device* device : devices) replicas.push_back({.slot = device->slot()});
  return devices[supervisor.board().Choose(replicas, claim)];
}

}  // namespace shunter::control
