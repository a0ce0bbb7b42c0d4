// Submissions whose work the front does: copies between devices.
//
// Each becomes two, one behind the other on its queue. The gate has the waits and the timeout. The
// second has the signals, and holds the queue until the front says how the copy went. Cancelling
// acts on the gate, so a copy that has begun runs to its end, like any other work.
#include "server/worker/executor.h"

namespace shunter::worker {

void Executor::SubmitRelayed(scheduler::Submission submission, Listener* listener) {
  const uint64_t id = submission.id;
  const uint64_t gate = NewId();
  const uint32_t tenant = submission.tenant;
  if (submission.queue == 0) submission.queue = kOwnQueue | id;
  Submit({.id = gate,
          .queue = submission.queue,
          .priority = submission.priority,
          .waits = std::exchange(submission.waits, {}),
          .deadline = std::exchange(submission.deadline, kNever),
          .tenant = submission.tenant,
          .end_by = std::exchange(submission.end_by, kNever)},
         std::make_shared<Work>(), nullptr);
  Enqueue(std::move(submission), std::make_shared<Work>(), listener);
  entries_.at(gate).guards = id;
  entries_.at(id).gate = gate;
  if (Accept(id, tenant)) return;
  // Before the gate can open.
  const absl::Status refusal = barred_.back().second;
  barred_.pop_back();
  scheduler_.Cancel(gate, refusal);
}

void Executor::PassGate(uint64_t relayed, const absl::Status& status) {
  if (status.ok()) return hooks_.relay(relayed);
  // The scheduler is in the middle of finishing the gate.
  barred_.emplace_back(relayed, status);
}

}  // namespace shunter::worker
