// Submissions whose work the front does: copies between devices.
//
// Each becomes two, one behind the other on its queue. The gate has the waits and the timeout. The
// second has the signals, and holds the queue until the front says how the copy went. Cancelling
// acts on the gate, so a copy that has begun runs to its end, like any other work.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/worker/executor.h"

namespace shunter::worker {
namespace {

bool MayRead(const Work& work, uint64_t buffer) {
  const v1::Submission& submission = work.submission;
  if (submission.has_copy()) return submission.copy().source() == buffer;
  if (submission.has_write_file()) return submission.write_file().buffer() == buffer;
  const auto is_state = [&](const v1::Binding& binding) {
    // Only its module can tell, and that is not on the device.
    if (!work.loaded) return true;
    return std::ranges::any_of(work.entry_point->manifest().outputs(), [&](const auto& output) {
      return output.state() && output.name() == binding.name();
    });
  };
  const v1::Call& call = submission.call();
  return std::ranges::count(call.inputs(), buffer, &v1::Binding::buffer) > 0 ||
         std::ranges::any_of(call.outputs(), [&](const v1::Binding& output) {
           return output.buffer() == buffer && is_state(output);
         });
}

}  // namespace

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

void Executor::FailReaders(uint64_t buffer) {
  const absl::Status cause = absl::DataLossError(
      absl::StrCat("buffer ", buffer,
                   " is suspect, since another device's worker died during a copy into it; "
                   "overwrite all of it, or trust it"));
  for (const auto& [id, entry] : entries_) {
    if (MayRead(*entry.work, buffer)) scheduler_.Doom(id, cause);
  }
}

void Executor::PassGate(uint64_t relayed, const absl::Status& status) {
  if (status.ok()) return hooks_.relay(relayed);
  // The scheduler is in the middle of finishing the gate.
  barred_.emplace_back(relayed, status);
}

}  // namespace shunter::worker
