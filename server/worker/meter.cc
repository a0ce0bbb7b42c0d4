#include "server/worker/meter.h"

#include <algorithm>
#include <utility>

namespace shunter::worker {
namespace {

uint64_t NanosecondsBetween(Time from, Time to) {
  return to > from ? std::chrono::nanoseconds(to - from).count() : 0;
}

}  // namespace

Meter::Meter(const ipc::Tally* tally)
    : device_(tally != nullptr ? &tally->device() : nullptr),
      tenants_(tally != nullptr ? tally->tenants() : std::span<ipc::TenantTally>()) {}

void Meter::AddModule(uint64_t key) {
  if (device_ == nullptr || modules_.contains(key)) return;
  const auto place = std::find_if(device_->modules.rbegin(), device_->modules.rend(),
                                  [](const ipc::ModuleTally& one) { return one.key.get() == 0; });
  if (place == device_->modules.rend()) return;
  for (ipc::Count* count : {&place->pending, &place->finished, &place->failed, &place->timed,
                            &place->wait, &place->queue, &place->execute}) {
    count->Set(0);
  }
  place->key.Set(key);
  modules_[key] = &*place;
}

void Meter::RemoveModule(uint64_t key) {
  if (const auto removed = modules_.extract(key)) removed.mapped()->key.Set(0);
}

ipc::ModuleTally* Meter::ModuleOf(const Mark& mark) {
  return mark.module != nullptr && mark.module->key.get() == mark.key ? mark.module : nullptr;
}

void Meter::Arrive(Mark& mark, uint32_t tenant, uint64_t module) {
  if (device_ == nullptr) return;
  mark.tenant = &tenants_[tenant < tenants_.size() ? tenant : 0];
  mark.tenant->unfinished.Add();
  const auto found = modules_.find(module);
  if (found == modules_.end()) return;
  mark.module = found->second;
  mark.key = module;
  mark.module->pending.Add();
}

void Meter::Start(Mark& mark, Time now) {
  if (mark.tenant == nullptr || mark.started != kNever) return;
  Advance(now);
  ++running_;
  mark.started = now;
  mark.share_at_start = share_;
  mark.tenant->running.Add();
  if (ipc::ModuleTally* module = ModuleOf(mark)) module->pending.Drop();
}

void Meter::Finish(const Mark& mark, absl::StatusCode code, Time arrived, Time ready, Time now) {
  if (mark.tenant == nullptr) return;
  ipc::TenantTally& tenant = *mark.tenant;
  tenant.unfinished.Drop();
  tenant.finished[std::min(static_cast<size_t>(code), ipc::kStatusCodes - 1)].Add();
  ipc::ModuleTally* module = ModuleOf(mark);
  if (module != nullptr) {
    module->finished.Add();
    if (code != absl::StatusCode::kOk) module->failed.Add();
    if (mark.started == kNever) module->pending.Drop();
  }
  if (mark.started == kNever) return;

  Advance(now);
  --running_;
  tenant.running.Drop();
  tenant.device_time.Add(share_ - mark.share_at_start);
  ready = std::max(arrived, std::min(ready, mark.started));
  const uint64_t wait = NanosecondsBetween(arrived, ready);
  const uint64_t queue = NanosecondsBetween(ready, mark.started);
  const uint64_t execute = NanosecondsBetween(mark.started, now);
  tenant.wait.Observe(wait);
  tenant.queue.Observe(queue);
  tenant.execute.Observe(execute);
  if (module == nullptr) return;
  module->timed.Add();
  module->wait.Add(wait);
  module->queue.Add(queue);
  module->execute.Add(execute);
}

void Meter::CountBatch(uint64_t rows) {
  if (device_ != nullptr) device_->batch_rows.Observe(rows);
}

void Meter::ChangeBusy(bool busy, Time now) {
  Advance(now);
  busy_ = busy;
  device_->busy.Set(busy, now);
}

void Meter::Advance(Time now) {
  const uint64_t passed = NanosecondsBetween(std::exchange(advanced_, now), now);
  if (busy_) share_ += running_ > 1 ? passed / running_ : passed;
}

}  // namespace shunter::worker
