#include "server/control/stored_module.h"

#include <algorithm>

#include "base/status.h"

namespace shunter::control {

StoredModule::StoredModule(uint64_t key, std::shared_ptr<const module::Module> file, UniqueFd fd)
    : key_(key),
      file_(std::move(file)),
      fd_(std::move(fd)),
      has_state_(std::ranges::any_of(file_->manifest().entry_points(), [](const auto& entry_point) {
        return std::ranges::any_of(entry_point.outputs(), &v1::Parameter::state);
      })) {}

StoredModule::~StoredModule() {
  if (gone_) gone_();
  internal::Request request;
  request.set_unload_module(key_);
  for (const Placement& placement : placements_) {
    placement.worker->module_bytes -= file_->size();
    placement.worker->Send(request);
  }
  for (const auto& [device, refuser] : refused_) {
    if (const auto worker = refuser.lock()) worker->Send(request);
  }
}

void StoredModule::WhenGone(std::function<void()> gone) {
  const std::lock_guard lock(mutex_);
  gone_ = std::move(gone);
}

void StoredModule::Configure(internal::Policy policy, std::map<std::string, uint32_t> instances,
                             bool confined) {
  policy_ = std::move(policy);
  instances_ = std::move(instances);
  confined_ = confined;
}

bool StoredModule::MeantFor(const std::string& device) const {
  if (instances_.empty() || instances_.contains(device)) return true;
  const std::lock_guard lock(mutex_);
  return !confined_ && std::ranges::any_of(placements_, [&](const Placement& placement) {
    return placement.loaded && placement.worker->device() == device;
  });
}

Presence StoredModule::PresenceOn(const Worker& worker) const {
  const std::lock_guard lock(mutex_);
  for (const Placement& placement : placements_) {
    if (placement.worker.get() != &worker) continue;
    return placement.loaded ? Presence::kLoaded : Presence::kLoading;
  }
  return refused_.contains(worker.device()) ? Presence::kRefused : Presence::kAbsent;
}

absl::Status StoredModule::PlaceOn(const std::shared_ptr<Worker>& worker, Done loaded) {
  std::unique_lock lock(mutex_);
  auto placement = std::ranges::find(placements_, worker, &Placement::worker);
  if (placement == placements_.end()) {
    std::erase_if(placements_,
                  [](const Placement& old) { return old.loaded && !old.worker->health().ok(); });
    internal::Request request;
    request.set_id(worker->NewId());
    request.mutable_load_module()->set_key(key_);
    internal::Policy& policy = *request.mutable_load_module()->mutable_policy() = policy_;
    if (const auto count = instances_.find(worker->device()); count != instances_.end()) {
      policy.set_instances(count->second);
    }
    RETURN_IF_ERROR(worker->Call(
        request,
        [self = shared_from_this(), worker](const absl::Status& status) {
          self->Settle(worker, status);
        },
        std::array{fd_.get()}));
    placement = placements_.insert(placements_.end(), {.worker = worker});
    worker->module_bytes += file_->size();
  }
  if (!loaded) return absl::OkStatus();
  if (placement->loaded) {
    lock.unlock();
    loaded(worker->health());
  } else {
    placement->waiting.push_back(std::move(loaded));
  }
  return absl::OkStatus();
}

void StoredModule::Settle(const std::shared_ptr<Worker>& worker, const absl::Status& status) {
  std::unique_lock lock(mutex_);
  const auto placement = std::ranges::find(placements_, worker, &Placement::worker);
  const std::vector<Done> waiting = std::exchange(placement->waiting, {});
  placement->loaded = true;
  if (!status.ok()) {
    // The next call that comes to this device tries again. Until then the worker keeps the failure,
    // for the submissions that are still on their way to it.
    refused_[worker->device()] = worker;
    placements_.erase(placement);
    worker->module_bytes -= file_->size();
  }
  lock.unlock();
  for (const Done& loaded : waiting) loaded(WithContext(status, worker->device()));
}

v1::Module StoredModule::Describe() const {
  v1::Module described;
  described.set_id(file_->id());
  described.set_label(file_->manifest().name());
  described.set_size_bytes(file_->size());
  for (const std::string& target : file_->targets()) described.add_targets(target);
  for (const auto& entry_point : file_->manifest().entry_points()) {
    v1::Signature& signature = *described.add_entry_points();
    signature.set_name(entry_point.name());
    *signature.mutable_dimensions() = entry_point.dimensions();
    *signature.mutable_inputs() = entry_point.inputs();
    *signature.mutable_outputs() = entry_point.outputs();
  }
  const std::lock_guard lock(mutex_);
  for (const Placement& placement : placements_) {
    if (placement.loaded && placement.worker->health().ok()) {
      described.add_devices(placement.worker->device());
    }
  }
  return described;
}

}  // namespace shunter::control
