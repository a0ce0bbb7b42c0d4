// A session's submissions. The front checks that the client owns what it names; the worker checks
// the work itself.
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "proto/ipc/submission.h"
#include "server/control/limits.h"
#include "server/control/session.h"
#include "server/control/stalls.h"
#include "server/control/suspect_use.h"

namespace shunter::control {
namespace {

// Of each kind: all that a valid submission can name, and few enough to fit in a record.
constexpr int kMaxTaught = 512;

absl::Status CheckCount(int count, const char* what) {
  if (count <= kMaxTimelinePoints) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the submission has ", count, " ", what, "; the limit is ", kMaxTimelinePoints));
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

void Session::Answer(const Ring& ring, v1::Submission& question, const absl::Status& no_room) {
  internal::Request request;
  internal::Answer& answer = *request.mutable_answer();
  answer.set_client(ring.client);
  std::unique_lock lock(mutex_);
  const uint64_t number = ++last_submission_;
  const absl::Status forwarded = Forward(number, question, pending_[number], &ring, no_room);
  if (!forwarded.ok()) {
    lock.unlock();
    Finish(number, forwarded, false);
    ipc::ToMessage(forwarded, *answer.mutable_failure());
    lock.lock();
  }
  // Under the locks, so that a Revoke cannot overtake the answer.
  const auto deferral = services_.relays.DeferSuspicion();
  Teach(ring, question, answer);
  ring.worker->Send(request);
}

// Tells the worker of each thing that the question names and that the session may use there.
void Session::Teach(const Ring& ring, v1::Submission& question, internal::Answer& answer) {
  const auto name = [](internal::Answer::Known& known, uint64_t handle, uint64_t object) -> auto& {
    known.set_handle(handle);
    known.set_object(object);
    return known;
  };
  const auto queue = FindLocked<Queue>(question.queue(), HandleKind::kQueue);
  if (queue.ok() && (*queue)->device->name() == ring.worker->device()) {
    name(*answer.mutable_queue(), question.queue(), question.queue())
        .set_priority((*queue)->priority);
    answer.mutable_queue()->set_debug((*queue)->debug);
    answer.mutable_queue()->set_deadline_microseconds((*queue)->deadline_microseconds);
  }
  ipc::TranslateBuffers(question, [&](uint64_t handle) {
    const auto buffer = FindLocked<Buffer>(handle, HandleKind::kBuffer);
    // Every use of a suspect one must come here.
    if (buffer.ok() && (*buffer)->CheckOn(*ring.worker).ok() && !(*buffer)->suspect() &&
        answer.buffers_size() < kMaxTaught) {
      name(*answer.add_buffers(), handle, (*buffer)->handle());
    }
    return handle;
  });
  for (const auto* points : {&question.waits(), &question.signals()}) {
    for (const v1::TimelinePoint& point : *points) {
      const auto held = FindLocked<HeldTimeline>(point.timeline(), HandleKind::kTimeline);
      if (!held.ok() || answer.timelines_size() >= kMaxTaught) continue;
      (*held)->timeline->ShareWith(ring.worker);
      name(*answer.add_timelines(), point.timeline(), (*held)->timeline->handle())
          .set_may_signal((*held)->may_signal);
    }
  }
  if (!question.has_call() || !services_.admission.CheckOpen().ok()) return;
  answer.set_generation(services_.catalog.generation());
  const auto module = services_.catalog.Find(question.call().module());
  if (module.ok() && CheckAdmitted(**module, *ring.worker).ok())
    answer.set_module((*module)->key());
}

absl::Status Session::CheckAdmitted(const StoredModule& module, const Worker& worker) const {
  ASSIGN_OR_RETURN(const Device* device, services_.supervisor.Find(worker.device()));
  return device->CheckAdmits(module);
}

absl::Status Session::Forward(uint64_t number, v1::Submission submission, Pending& pending,
                              const Ring* ring, const absl::Status& no_room) {
  internal::Request request;
  internal::Submit& submit = *request.mutable_submit();
  v1::Submission& sent = *submit.mutable_submission() = std::move(submission);
  absl::Status refusal = CheckSignals(sent, pending);
  if (sent.has_refusal()) refusal = absl::InvalidArgumentError(sent.refusal());
  RETURN_IF_ERROR(ended_);
  submit.set_tenant(tenant_);
  submit.set_priority(std::min(0, services_.admission.tenant(tenant_).max_priority));
  if (ring != nullptr) {
    pending.worker = ring->worker;
    submit.set_client(ring->client);
  }
  if (ring == nullptr || sent.queue() != 0) {
    ASSIGN_OR_RETURN(const auto queue, FindLocked<Queue>(sent.queue(), HandleKind::kQueue));
    submit.set_priority(queue->priority);
    submit.set_debug(queue->debug);
    submit.set_deadline_microseconds(queue->deadline_microseconds);
    if (ring == nullptr) {
      ASSIGN_OR_RETURN(const Link link, queue->device->link());
      pending.worker = link.worker;
    } else if (queue->device->name() != ring->worker->device()) {
      return absl::InvalidArgumentError(absl::StrCat("the queue is on ", queue->device->name(),
                                                     ", but the ring leads to ",
                                                     ring->worker->device()));
    }
  }
  RETURN_IF_ERROR(no_room);
  if (pending_.size() > kMaxUnfinishedSubmissions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the session has ", kMaxUnfinishedSubmissions,
                     " unfinished submissions, which is the limit"));
  }
  RETURN_IF_ERROR(CheckCount(sent.signals_size(), "signals"));

  const auto deferral = services_.relays.DeferSuspicion();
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
  request.set_id(pending.worker->NewId());
  RETURN_IF_ERROR(pending.worker->Call(
      request,
      [self = shared_from_this(), number](const absl::Status& status) {
        self->Finish(number, status, true);
      },
      {},
      pending.relayed ? services_.relays.Serve(std::move(pending.relayed), pending.worker)
                      : nullptr));
  pending.request = request.id();
  if (!pending.waits.empty() || !pending.signals.empty()) services_.stalls.Stir();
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
    auto timeline = FindTimelineLocked(signals[i].timeline(), Right::kSignal);
    const absl::Status status = timeline.ok() ? (*timeline)->Expect(value) : timeline.status();
    first_error.Update(status);
    if (!status.ok()) continue;
    signals[i].set_timeline((*timeline)->handle());
    pending.signals.emplace_back(*std::move(timeline), value);
    signals.SwapElements(kept++, i);
  }
  signals.DeleteSubrange(kept, signals.size() - kept);
  return first_error;
}

absl::Status Session::CheckWaits(v1::Submission& submission, Pending& pending) {
  RETURN_IF_ERROR(CheckCount(submission.waits_size(), "waits"));
  for (v1::TimelinePoint& wait : *submission.mutable_waits()) {
    ASSIGN_OR_RETURN(auto timeline, FindTimelineLocked(wait.timeline(), Right::kWait));
    // The worker's copy may have got past the failure, which must hold for all later work.
    RETURN_IF_ERROR(timeline->Outcome(wait.value()).value_or(absl::OkStatus()));
    timeline->ShareWith(pending.worker);
    wait.set_timeline(timeline->handle());
    pending.waits.emplace_back(std::move(timeline), wait.value());
  }
  return absl::OkStatus();
}

absl::Status Session::CheckWork(internal::Submit& submit, Pending& pending) {
  v1::Submission& submission = *submit.mutable_submission();
  if (const size_t size = submission.ByteSizeLong(); size > kMaxSubmissionBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the submission's message is ", size,
                                                   " bytes; the limit is ", kMaxSubmissionBytes));
  }
  // Work of a kind that this release lacks would otherwise pass for none, and signal success.
  if (ipc::HasUnknownField(submission)) {
    return absl::UnimplementedError("the submission has a field that this daemon does not know");
  }
  if (submission.has_copy()) RETURN_IF_ERROR(CheckRelayed(submit, pending));
  absl::Status status;
  std::vector<std::shared_ptr<Buffer>> suspects;
  ipc::TranslateBuffers(submission, [&](uint64_t handle) {
    const auto buffer = FindLocked<Buffer>(handle, HandleKind::kBuffer);
    status.Update(buffer.ok() ? (*buffer)->CheckOn(*pending.worker) : buffer.status());
    if (buffer.ok() && (*buffer)->suspect()) suspects.push_back(*buffer);
    return buffer.ok() ? (*buffer)->handle() : 0;
  });
  RETURN_IF_ERROR(status);
  if (submission.has_call()) RETURN_IF_ERROR(CheckCall(submit, pending));
  if (suspects.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      pending.overwritten,
      CheckUseOfSuspects(submission, suspects, pending.module ? &pending.module->file() : nullptr));
  return absl::OkStatus();
}

absl::Status Session::CheckCall(internal::Submit& submit, Pending& pending) {
  RETURN_IF_ERROR(services_.admission.CheckOpen());
  const v1::Call& call = submit.submission().call();
  if (call.has_priority()) {
    ASSIGN_OR_RETURN(const int32_t priority,
                     services_.admission.GrantPriority(tenant_, call.priority()));
    submit.set_priority(priority);
  }
  if (call.has_deadline_microseconds())
    submit.set_deadline_microseconds(call.deadline_microseconds());
  ASSIGN_OR_RETURN(pending.module, services_.catalog.Find(call.module()));
  RETURN_IF_ERROR(CheckAdmitted(*pending.module, *pending.worker));
  submit.set_module(pending.module->key());
  return pending.module->PlaceOn(pending.worker);
}

// Takes the copy out of the submission if the queue's worker cannot do it alone.
absl::Status Session::CheckRelayed(internal::Submit& submit, Pending& pending) {
  const v1::Copy& copy = submit.submission().copy();
  ASSIGN_OR_RETURN(auto from, FindLocked<Buffer>(copy.source(), HandleKind::kBuffer));
  ASSIGN_OR_RETURN(auto to, FindLocked<Buffer>(copy.destination(), HandleKind::kBuffer));
  if (from->worker() == pending.worker && to->worker() == pending.worker) return absl::OkStatus();
  RETURN_IF_ERROR(
      WithContext(from->CheckRange(copy.source_offset(), copy.size()), "the copy's source"));
  RETURN_IF_ERROR(WithContext(to->CheckRange(copy.destination_offset(), copy.size()),
                              "the copy's destination"));
  pending.relayed = std::make_shared<Relays::Copy>(
      Relays::Copy{std::move(from), copy.source_offset(), std::move(to), copy.destination_offset(),
                   copy.size(), submit.priority(), tenant_});
  submit.set_relayed(true);
  submit.mutable_submission()->clear_copy();
  return absl::OkStatus();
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
  for (const Place& place : pending.overwritten) {
    if (status.ok()) place.buffer->NoteOverwritten(place.offset, place.size);
  }
  for (const auto& [timeline, value] : pending.waits) {
    if (status.ok()) timeline->Reach(value, pending.worker.get());
  }
  for (const auto& [timeline, value] : pending.signals) {
    timeline->Settle(value, status, by_worker ? pending.worker.get() : nullptr);
  }
  CountFinished(pending.worker ? pending.worker->device() : "", status.code());
  if (pending.done) pending.done(status);
}

}  // namespace shunter::control
