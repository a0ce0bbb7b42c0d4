// What an executor tells the front of its submissions: traces, the unfinished ones, and the
// commands that a debug mode is running.
#include "absl/strings/str_join.h"
#include "proto/ipc/status_message.h"
#include "server/worker/executor.h"

namespace shunter::worker {
namespace {

constexpr uint32_t kMaxListed = 1 << 20;

std::string LabelOf(const Work& work, bool relayed) {
  if (relayed) return "copy between devices";
  if (work.entry_point != nullptr) return work.entry_point->label();
  const auto* field = v1::Submission::descriptor()->FindFieldByNumber(work.submission.work_case());
  if (field != nullptr) return field->name();
  return work.operations.empty() ? "barrier" : "compaction";
}

void AddPoint(const scheduler::Point& point, v1::TimelinePoint& added) {
  added.set_timeline(point.timeline);
  added.set_value(point.value);
}

absl::StatusOr<std::shared_ptr<UniqueFd>> WriteOut(const internal::Activity& activity) {
  const std::string bytes = activity.SerializeAsString();
  ASSIGN_OR_RETURN(UniqueFd fd, CreateSharedMemory("shunter-activity", bytes.size()));
  ASSIGN_OR_RETURN(const Mapping pages,
                   Mapping::Shared(fd.get(), bytes.size(), Mapping::Access::kReadWrite));
  std::ranges::copy(std::as_bytes(std::span(bytes)), pages.bytes().begin());
  return std::make_shared<UniqueFd>(std::move(fd));
}

}  // namespace

void Executor::StartTrace(uint32_t room) {
  tracer_ = std::make_unique<Tracer>(room, now_);
  device_.TimeWork(true);
}

void Executor::EndTrace(uint64_t id) {
  device_.TimeWork(false);
  if (!tracer_) return hooks_.reply(id, absl::FailedPreconditionError("no trace is on"), nullptr);
  SendActivity(id, std::move(tracer_));
}

void Executor::ListUnfinished(uint64_t id) {
  SendActivity(id, std::make_unique<Tracer>(kMaxListed, now_));
}

void Executor::SendActivity(uint64_t id, std::unique_ptr<Tracer> tracer) {
  for (const auto& [unfinished, entry] : entries_) Record(*tracer, unfinished, entry, nullptr);
  background_.Run(
      Background::Kind::kReports,
      [gathered = std::shared_ptr(std::move(tracer)),
       lane = device_.info().capabilities.compute_lanes] {
        internal::Activity activity = std::move(*gathered).Take();
        activity.set_copy_lane(lane);
        return WriteOut(activity);
      },
      [this, id](const absl::StatusOr<std::shared_ptr<UniqueFd>>& file) {
        if (!file.ok()) return hooks_.reply(id, file.status(), nullptr);
        hooks_.reply_with_file(id, std::move(**file));
      });
}

void Executor::Record(Tracer& tracer, uint64_t id, const Entry& entry,
                      const absl::Status* result) const {
  internal::Activity::Submission* const added = tracer.Add(id, entry.number);
  if (added == nullptr) return;
  const scheduler::Submission& submission = scheduler_.SubmissionOf(id);
  const bool own_queue = (submission.queue & kOwnQueue) != 0;
  added->set_queue(own_queue ? 0 : submission.queue);
  added->set_label(LabelOf(*entry.work, entry.gate != 0));
  for (const scheduler::Point& wait : submission.waits) {
    if (result != nullptr || !scheduler_.Find(wait.timeline)->Outcome(wait.value)) {
      AddPoint(wait, *added->add_waits());
    }
  }
  for (const scheduler::Point& signal : submission.signals) AddPoint(signal, *added->add_signals());
  added->set_submitted(Nanoseconds(entry.arrived));
  added->set_started(Nanoseconds(entry.issued));
  if (result != nullptr) {
    added->set_finished(Nanoseconds(now_));
    if (!result->ok()) ipc::ToMessage(*result, *added->mutable_status());
  } else if (entry.steps && !entry.steps->on_device()) {
    added->set_blocked_on(entry.steps->doing());
  }
}

void Executor::SayRunning(uint64_t id, const std::string& command) {
  if (command.empty()) {
    if (running_.erase(id) == 0) return;
  } else {
    running_[id] = command;
  }
  const auto value = [](std::string* out, const auto& each) { *out += each.second; };
  hooks_.running(Printable(absl::StrJoin(running_, "; ", value)));
}

}  // namespace shunter::worker
