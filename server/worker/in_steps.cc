// An executor's submissions that go to the device a step at a time, and the pool's moves.
#include "absl/strings/match.h"
#include "server/worker/executor.h"
#include "server/worker/routine.h"

namespace shunter::worker {

hal::Ticket Executor::IssueStep(uint64_t id, Entry& entry, uint32_t lane) {
  if (!entry.steps) {
    entry.steps = std::make_shared<Steps>(Steps::Hooks{
        .ready = [this, id] { scheduler_.Resume(id); },
        .conclude = [this, id](const absl::Status& status) { scheduler_.Conclude(id, status); },
        .waited =
            [this, id](const std::string& what) {
              const Time since = std::exchange(entries_.at(id).stirred, now_);
              if (tracer_) tracer_->Waited(id, what, since, now_);
            }});
    entry.steps->Own(RunInSteps(*entry.steps, services_, entry.work));
    entry.stirred = now_;
  }
  const std::span<const hal::Operation> operations = entry.steps->TakeStep();
  const std::string& label = entry.steps->doing();
  if (entry.work->debug != v1::NO_DEBUGGING && !operations.empty()) SayRunning(id, label);
  const hal::Ticket ticket =
      IssueOnDevice(id, lane, {}, operations, operations.empty() ? "start" : label);
  if (!entry.steps->last()) steps_[{ticket.lane, ticket.sequence}] = id;
  return ticket;
}

bool Executor::CompleteStep(const hal::Completion& completion) {
  const auto step = steps_.extract({completion.ticket.lane, completion.ticket.sequence});
  if (!step) return false;
  const uint64_t id = step.mapped();
  Entry& entry = entries_.at(id);
  if (!completion.status.ok()) {
    const auto command = running_.find(id);
    const bool unnamed = command != running_.end() &&
                         !absl::StrContains(completion.status.message(), command->second);
    scheduler_.Complete(
        {completion.ticket,
         unnamed ? WithContext(completion.status, command->second) : completion.status},
        now_);
    return true;
  }
  if (!running_.empty()) SayRunning(id, "");
  entry.stirred = now_;
  if (scheduler_.Pause(completion.ticket, now_)) entry.steps->Ended();
  return true;
}

std::function<bool()> Executor::MarkIssued() const {
  return [this, issued = last_issued_] {
    return std::ranges::equal(last_ended_, issued, std::greater_equal());
  };
}

Outcome Executor::SubmitMoves(std::vector<hal::Operation> moves) {
  const uint64_t id = NewId();
  auto work = std::make_shared<Work>();
  work->operations = std::move(moves);
  Enqueue({.id = id, .priority = INT16_MAX, .kind = scheduler::WorkKind::kCopy}, std::move(work),
          nullptr);
  scheduler_.Prepared(id, absl::OkStatus());
  return entries_.at(id).ended = std::make_shared<Eventual<void>>();
}

}  // namespace shunter::worker
