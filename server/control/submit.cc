// A session's submissions. The front checks that the client owns what it names; the worker checks
// the work itself.
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/control/limits.h"
#include "server/control/session.h"

namespace shunter::control {
namespace {

absl::Status CheckCount(int count, const char* what) {
  if (count <= kMaxTimelinePoints) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the submission has ", count, " ", what, "; the limit is ", kMaxTimelinePoints));
}

absl::InlinedVector<uint64_t, 8> BuffersOf(const v1::Submission& submission) {
  if (submission.has_copy()) return {submission.copy().source(), submission.copy().destination()};
  if (submission.has_fill()) return {submission.fill().buffer()};
  absl::InlinedVector<uint64_t, 8> buffers;
  for (const v1::Binding& input : submission.call().inputs()) buffers.push_back(input.buffer());
  for (const v1::Binding& output : submission.call().outputs()) buffers.push_back(output.buffer());
  return buffers;
}

}  // namespace

uint64_t Session::Submit(v1::Submission submission, Done done) {
  std::unique_lock lock(mutex_);
  const uint64_t number = ++last_submission_;
  Pending& pending = pending_[number];
  pending.done = std::move(done);
  const absl::Status forwarded = Forward(number, std::move(submission), pending);
  lock.unlock();
  if (!forwarded.ok()) Finish(number, forwarded, false);
  return number;
}

absl::Status Session::Forward(uint64_t number, v1::Submission submission, Pending& pending) {
  internal::Request request;
  internal::Submit& submit = *request.mutable_submit();
  v1::Submission& sent = *submit.mutable_submission() = std::move(submission);
  absl::Status refusal = CheckSignals(sent, pending);

  ASSIGN_OR_RETURN(const auto queue, FindLocked<Queue>(sent.queue(), HandleKind::kQueue));
  ASSIGN_OR_RETURN(const Link link, queue->device->link());
  pending.worker = link.worker;
  if (pending_.size() > kMaxUnfinishedSubmissions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the session has ", kMaxUnfinishedSubmissions,
                     " unfinished submissions, which is the limit"));
  }
  RETURN_IF_ERROR(CheckCount(sent.signals_size(), "signals"));

  if (refusal.ok()) refusal = CheckWaits(sent, pending);
  if (refusal.ok()) refusal = CheckWork(submit, pending);
  if (!refusal.ok()) {
    // Failing it here would fail its timelines ahead of the queue's earlier work.
    v1::Submission rest;
    rest.set_queue(sent.queue());
    rest.set_timeout_microseconds(sent.timeout_microseconds());
    rest.mutable_signals()->Swap(sent.mutable_signals());
    sent = std::move(rest);
    ipc::ToMessage(refusal, *submit.mutable_refusal());
  }
  for (const auto& [timeline, value] : pending.signals) timeline->ShareWith(pending.worker);
  submit.set_priority(queue->priority);
  request.set_id(pending.worker->NewId());
  RETURN_IF_ERROR(pending.worker->Call(
      request, [self = shared_from_this(), number](const absl::Status& status) {
        self->Finish(number, status, true);
      }));
  pending.request = request.id();
  return absl::OkStatus();
}

// Takes on every valid signal even after a bad one, since a refusal must fail them all. The bad
// ones are taken out of the submission.
absl::Status Session::CheckSignals(v1::Submission& submission, Pending& pending) {
  absl::Status first_error;
  auto& signals = *submission.mutable_signals();
  int kept = 0;
  for (int i = 0; i < signals.size(); ++i) {
    const uint64_t value = signals[i].value();
    auto timeline = FindLocked<SharedTimeline>(signals[i].timeline(), HandleKind::kTimeline);
    const absl::Status status = timeline.ok() ? (*timeline)->Expect(value) : timeline.status();
    first_error.Update(status);
    if (!status.ok()) continue;
    pending.signals.emplace_back(*std::move(timeline), value);
    signals.SwapElements(kept++, i);
  }
  signals.DeleteSubrange(kept, signals.size() - kept);
  return first_error;
}

absl::Status Session::CheckWaits(const v1::Submission& submission, Pending& pending) {
  RETURN_IF_ERROR(CheckCount(submission.waits_size(), "waits"));
  for (const v1::TimelinePoint& wait : submission.waits()) {
    ASSIGN_OR_RETURN(auto timeline,
                     FindLocked<SharedTimeline>(wait.timeline(), HandleKind::kTimeline));
    // The worker's copy may have got past the failure, which must hold for all later work.
    RETURN_IF_ERROR(timeline->Outcome(wait.value()).value_or(absl::OkStatus()));
    timeline->ShareWith(pending.worker);
    pending.waits.push_back(std::move(timeline));
  }
  return absl::OkStatus();
}

absl::Status Session::CheckWork(internal::Submit& submit, Pending& pending) {
  const v1::Submission& submission = submit.submission();
  if (const size_t size = submission.ByteSizeLong(); size > kMaxSubmissionBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the submission's message is ", size,
                                                   " bytes; the limit is ", kMaxSubmissionBytes));
  }
  // Work of a kind that this release lacks would otherwise pass for none, and signal success.
  if (!v1::Submission::GetReflection()->GetUnknownFields(submission).empty()) {
    return absl::UnimplementedError("the submission has a field that this daemon does not know");
  }
  for (const uint64_t handle : BuffersOf(submission)) {
    ASSIGN_OR_RETURN(const auto buffer, FindLocked<Buffer>(handle, HandleKind::kBuffer));
    RETURN_IF_ERROR(buffer->CheckOn(*pending.worker));
  }
  if (!submission.has_call()) return absl::OkStatus();
  ASSIGN_OR_RETURN(pending.module, services_.catalog.Find(submission.call().module()));
  submit.set_module(pending.module->key());
  return pending.module->PlaceOn(pending.worker);
}

void Session::Cancel(uint64_t number) {
  const std::lock_guard lock(mutex_);
  const auto found = pending_.find(number);
  if (found != pending_.end() && found->second.request != 0) {
    found->second.worker->Cancel(found->second.request);
  }
}

void Session::Finish(uint64_t number, const absl::Status& status, bool by_worker) {
  std::unique_lock lock(mutex_);
  const Pending pending = std::move(pending_.extract(number).mapped());
  lock.unlock();
  for (const auto& [timeline, value] : pending.signals) {
    timeline->Settle(value, status, by_worker ? pending.worker.get() : nullptr);
  }
  services_.metrics.CountSubmission(pending.worker ? pending.worker->device() : "", status.code());
  pending.done(status);
}

}  // namespace shunter::control
