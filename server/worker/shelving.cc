// An executor's calls whose modules are not on the device, and its part in freeing memory.
#include "server/worker/executor.h"

namespace shunter::worker {

void Executor::MeetModule(uint64_t id, Work& work, bool due) {
  Resident& resident = *work.resident;
  if (const std::shared_ptr<LoadedModule>& module = resident.open()) {
    residency_.Join(resident, id);
    absl::Status status = PrepareProgram(id, module);
    if (!status.ok()) scheduler_.Prepared(id, std::move(status));
  } else if (!resident.failure().ok()) {
    scheduler_.Prepared(id, resident.failure());
  } else if (due || !resident.settled()) {
    residency_.Await(work.resident, id);
  } else {
    // A call that is far back in its queue must not bring a module in ahead of those before it.
    scheduler_.Shelve(id);
  }
}

void Executor::EndAwait(uint64_t id, const absl::Status& status) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  if (!status.ok()) return scheduler_.Prepared(id, status);
  MeetModule(id, *found->second.work, true);
}

// Other submissions may share its Work, so it gets a new one.
void Executor::Shelve(uint64_t id) {
  std::shared_ptr<Work>& work = entries_.at(id).work;
  work = std::make_shared<Work>(Work{.submission = work->submission,
                                     .module = work->module,
                                     .invoke = work->invoke,
                                     .debug = work->debug,
                                     .buffers = work->buffers,
                                     .pooled = work->pooled,
                                     .resident = work->resident,
                                     .attachments = work->attachments});
  scheduler_.Shelve(id);
}

Residency::Progress Executor::ProgressOf(uint64_t id) const {
  using enum Residency::Progress;
  if (!scheduler_.Due(id)) return kWaiting;
  const Entry& entry = entries_.at(id);
  if (entry.work->script != nullptr) return entry.steps ? kStepping : kPreparing;
  return entry.work->ready ? kRunning : kPreparing;
}

void Executor::ForgetModule(uint64_t serial) {
  programs_.Forget(serial);
  buckets_.Unload(serial);
  flows_.Unload(serial);
  loans_.DropIdle();
}

void Executor::DropCaches(bool deep) {
  loans_.DropIdle();
  if (!deep) return;
  flows_.Clear();
  buckets_.Clear();
  programs_.DropReady();
}

}  // namespace shunter::worker
