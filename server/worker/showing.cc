// The figures that an executor shows in its device's tally, besides those that the meter keeps.
#include <utility>

#include "server/worker/executor.h"

namespace shunter::worker {

void Executor::PlanToShow() {
  constexpr Duration kLateness = std::chrono::milliseconds(50);
  if (show_due_ == kNever && meter_.device() != nullptr) show_due_ = now_ + kLateness;
}

void Executor::Show(bool worked) {
  ipc::DeviceTally* tally = meter_.device();
  if (tally == nullptr) return;
  const bool due = now_ >= show_due_;
  const bool requeued = std::exchange(shown_ready_, scheduler_.ready()) != scheduler_.ready();
  if (!worked && !due && !requeued) return;
  meter_.SetBusy(scheduler_.device_busy(), now_);
  tally->queued.Set(scheduler_.ready());
  tally->memory_bytes.Set(device_.bytes_in_use());
  tally->evictions.Set(residency_.evictions());
  tally->reloads.Set(residency_.reloads());

  // The rest would cost too much at every step.
  if (due) show_due_ = kNever;
  if (worked) PlanToShow();
  if (!due) return;
  tally->memory_limit.Set(capacity_);
  tally->pool_bytes.Set(pool_.bytes());
  tally->pool_used_bytes.Set(pool_.used());
  tally->programs_made.Set(programs_.made());
  const hal::Device::ReplayCounts replays = device_.replay_counts();
  tally->graphs_cached.Set(replays.cached);
  tally->graphs_patched.Set(replays.patched);
  tally->graphs_missed.Set(replays.stepwise);
  for (uint32_t tenant = 0; tenant < meter_.tenants().size(); ++tenant) {
    meter_.tenants()[tenant].memory_bytes.Set(quotas_.Of(tenant).memory_bytes());
  }
}

}  // namespace shunter::worker
