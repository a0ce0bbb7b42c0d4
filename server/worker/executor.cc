#include "server/worker/executor.h"

#include "base/status.h"
#include "proto/ipc/status_message.h"

namespace shunter::worker {
namespace {

scheduler::Points ToPoints(const google::protobuf::RepeatedPtrField<v1::TimelinePoint>& points) {
  scheduler::Points converted;
  converted.reserve(points.size());
  for (const v1::TimelinePoint& point : points) {
    converted.push_back({point.timeline(), point.value()});
  }
  return converted;
}

void Describe(hal::ModelOutcome& outcome, internal::Execution& execution) {
  for (const auto& [index, shape, size] : outcome.returned) {
    internal::Execution::Output& output = *execution.add_outputs();
    output.set_index(index);
    output.mutable_shape()->Add(shape.begin(), shape.end());
    output.set_size(size);
  }
  execution.set_data(std::move(outcome.data));
}

scheduler::WorkKind KindOf(const v1::Submission& submission) {
  if (submission.has_call()) return scheduler::WorkKind::kCompute;
  const bool idle =
      submission.work_case() == v1::Submission::WORK_NOT_SET || submission.has_refusal();
  return idle ? scheduler::WorkKind::kNone : scheduler::WorkKind::kCopy;
}

scheduler::Scheduler::Settings SchedulingOf(const internal::Start& start) {
  scheduler::Scheduler::Settings settings = {.no_priorities = start.no_priorities()};
  for (const internal::Tenant& tenant : start.tenants())
    settings.weights.push_back(tenant.weight());
  return settings;
}

}  // namespace

Time DeadlineAfter(Time now, uint64_t timeout_microseconds) {
  // About a century. Anything longer would overflow the clock, and is as good as no limit.
  constexpr uint64_t kLongestTimeout = uint64_t{3} << 50;
  if (timeout_microseconds == 0 || timeout_microseconds > kLongestTimeout) return kNever;
  return now + std::chrono::microseconds(timeout_microseconds);
}

Executor::Executor(hal::Device& device, Hooks hooks, Settings settings)
    : device_(device),
      hooks_(std::move(hooks)),
      debug_(settings.debug),
      meter_(settings.tally),
      show_due_(settings.tally != nullptr ? Time() : kNever),
      capacity_(settings.memory_budget == 0
                    ? device.info().memory_bytes
                    : std::min(settings.memory_budget, device.info().memory_bytes)),
      quotas_(settings.start),
      background_(hooks_.wake, {[this](Background::Plea plea) { relief_.Plead(std::move(plea)); },
                                [this] { return relief_.busy(); }}),
      residency_(
          device, background_, std::move(settings.load_plugin),
          {std::bind_front(&Executor::ProgressOf, this), std::bind_front(&Executor::Shelve, this),
           std::bind_front(&Executor::EndAwait, this),
           std::bind_front(&Executor::ForgetModule, this)}),
      programs_(device, background_),
      buckets_(device, background_, programs_),
      loans_(device, background_),
      pool_(device, background_, capacity_),
      flows_(device, background_),
      relief_(device, background_, pool_, residency_, capacity_,
              {std::bind_front(&Executor::DropCaches, this),
               std::bind_front(&Executor::MarkIssued, this),
               std::bind_front(&Executor::SubmitMoves, this),
               [this] { return buffers_.bytes() + pool_.used(); }}),
      callbacks_(background_, hooks_.wake),
      buffers_(device, background_, callbacks_, quotas_),
      scheduler_(device.info().capabilities, *this, SchedulingOf(settings.start)) {
  const hal::Capabilities& lanes = device.info().capabilities;
  last_issued_.resize(lanes.compute_lanes + 1 + lanes.model_lanes);
  last_ended_ = last_issued_;
}

void Executor::Handle(internal::Request request, Time now, Listener* listener) {
  now_ = now;
  PlanToShow();
  switch (request.kind_case()) {
    case internal::Request::kLoadModule:
      meter_.AddModule(request.load_module().key());
      residency_.Load(request.load_module(), hooks_.take_fd(),
                      [this, id = request.id()](const absl::Status& status) {
                        hooks_.reply(id, status, nullptr);
                      });
      break;
    case internal::Request::kUnloadModule:
      meter_.RemoveModule(request.unload_module());
      residency_.Unload(request.unload_module());
      break;
    case internal::Request::kCreateBuffer:
      CreateBuffer(request.id(), request.create_buffer());
      break;
    case internal::Request::kReleaseBuffer:
      buffers_.Release(request.release_buffer());
      break;
    case internal::Request::kSubmit:
      Submit(request.id(), *request.mutable_submit(), now, listener);
      break;
    case internal::Request::kCancel:
      Cancel(request.cancel());
      break;
    case internal::Request::kRelayed:
      scheduler_.Prepared(request.relayed().id(), ipc::FromMessage(request.relayed().outcome()));
      break;
    case internal::Request::kUpdateTimeline: {
      const internal::UpdateTimeline& update = request.update_timeline();
      scheduler_.Confirm(update.handle(), update.value());
      if (update.has_failure())
        scheduler_.Fail(update.handle(), ipc::FromMessage(update.failure()));
      break;
    }
    case internal::Request::kForgetTimeline:
      scheduler_.Forget(request.forget_timeline());
      break;
    case internal::Request::kStartTrace:
      StartTrace(request.start_trace());
      break;
    case internal::Request::kEndTrace:
      EndTrace(request.id());
      break;
    case internal::Request::kListUnfinished:
      ListUnfinished(request.id());
      break;
    case internal::Request::kAbandon:
      if (const auto found = entries_.find(request.abandon().id());
          found != entries_.end() && !found->second.steps) {
        Cancel(found->first, ipc::FromMessage(request.abandon().cause()));
      }
      break;
    default:
      hooks_.reply(request.id(), absl::UnimplementedError("the worker does not know this request"),
                   nullptr);
      break;
  }
}

bool Executor::Step(Time now) {
  now_ = now;
  bool delivered = background_.Deliver(now);
  delivered = callbacks_.Listen() || delivered;
  completions_.clear();
  if (scheduler_.device_busy()) recorder_.Poll(completions_);
  for (const hal::Completion& completion : completions_) Complete(completion);
  issued_ = false;
  scheduler_.Run(now);
  // These could not be seen to from within the scheduler.
  while (!barred_.empty() || !unshelved_.empty()) {
    for (const auto& [id, cause] : std::exchange(barred_, {})) scheduler_.Cancel(id, cause);
    for (const uint64_t id : std::exchange(unshelved_, {})) EndAwait(id, absl::OkStatus());
    scheduler_.Run(now);
  }
  relief_.Look();
  const bool worked = delivered || issued_ || !completions_.empty();
  Show(worked);
  return worked;
}

void Executor::CreateBuffer(uint64_t id, const internal::CreateBuffer& create) {
  const bool has_fd = create.imported() != local::v1::Memory::KIND_UNSPECIFIED ||
                      create.file() != local::v1::ImportFile::KIND_UNSPECIFIED;
  buffers_.Create(create, has_fd ? hooks_.take_fd() : UniqueFd(),
                  [this, id](const BufferTable::Result& buffer) {
                    hooks_.reply(id, buffer.status(), buffer.ok() ? buffer->get() : nullptr);
                  });
}

void Executor::Submit(uint64_t id, internal::Submit& submit, Time now, Listener* listener) {
  const v1::Submission& given = submit.submission();
  scheduler::Submission submission = {.id = id,
                                      .queue = given.queue(),
                                      .priority = submit.priority(),
                                      .waits = ToPoints(given.waits()),
                                      .signals = ToPoints(given.signals()),
                                      .deadline = DeadlineAfter(now, given.timeout_microseconds()),
                                      .tenant = submit.tenant(),
                                      .end_by = DeadlineAfter(now, submit.deadline_microseconds())};
  if (submit.relayed()) return SubmitRelayed(std::move(submission), listener);
  auto work = std::make_shared<Work>();
  work->submission = std::move(*submit.mutable_submission());
  work->module = submit.module();
  work->debug = submit.debug();
  if (submit.has_invoke()) work->invoke = std::move(*submit.mutable_invoke());
  if (!submit.has_refusal()) return Submit(std::move(submission), std::move(work), listener);
  Enqueue(std::move(submission), std::move(work), listener);
  if (Accept(id, submit.tenant())) scheduler_.Prepared(id, ipc::FromMessage(submit.refusal()));
}

void Executor::Submit(scheduler::Submission submission, std::shared_ptr<Work> work,
                      Listener* listener) {
  const uint64_t id = submission.id;
  const uint32_t tenant = submission.tenant;
  // Such work moves a payload for the front or a client's library, or is a relay's gate.
  const bool own =
      (submission.queue == 0 && submission.waits.empty() && !work->submission.has_call()) ||
      (listener == nullptr && (id & kOwnId) != 0);
  Work& enqueued = Enqueue(std::move(submission), std::move(work), listener);
  if (own || enqueued.submission.has_free() || Accept(id, tenant)) return Prepare(id, enqueued);
  // So that the work which follows can say why the buffer has no memory.
  if (enqueued.submission.has_allocate() && !enqueued.ready) {
    PrepareTransfer(enqueued).IgnoreError();
  }
}

bool Executor::Accept(uint64_t id, uint32_t tenant) {
  Entry& entry = entries_.at(id);
  meter_.Arrive(entry.mark, tenant, entry.work->module);
  Account& account = quotas_.Of(tenant);
  absl::Status admitted = quotas_.Admit(account);
  if (!admitted.ok()) {
    // Its listener is not ready to hear of its end.
    barred_.emplace_back(id, std::move(admitted));
    return false;
  }
  entry.account = &account;
  return true;
}

Work& Executor::Enqueue(scheduler::Submission submission, std::shared_ptr<Work> work,
                        Listener* listener) {
  if (submission.kind == scheduler::WorkKind::kNone) submission.kind = KindOf(work->submission);
  Entry& entry = entries_[submission.id] = {std::move(work), listener, now_, ++last_number_};
  // A queue's work may wait for long on a timeline, so it counts only once it is issued.
  if (submission.queue == 0) {
    submission.queue = kOwnQueue | submission.id;
    Count(entry, true);
  }
  scheduler_.Submit(std::move(submission));
  return *entry.work;
}

void Executor::Count(Entry& entry, bool counted) {
  if (std::exchange(entry.counted, counted) == counted) return;
  load_ = counted ? load_ + 1 : load_ - 1;
  if (hooks_.load != nullptr) hooks_.load->store(load_, std::memory_order_relaxed);
}

void Executor::Cancel(uint64_t id, absl::Status cause) {
  if (const auto found = entries_.find(id); found != entries_.end() && found->second.gate != 0) {
    id = found->second.gate;
  }
  scheduler_.Cancel(id, std::move(cause));
}

hal::Ticket Executor::Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) {
  issued_ = true;
  Entry& entry = entries_.at(id);
  if (!entry.steps) entry.issued = now_;
  Count(entry, true);
  meter_.Start(entry.mark, now_);
  const Work& work = *entry.work;
  if (work.in_steps) return IssueStep(id, entry, lane);
  if (work.membership && work.membership->rows != 0) meter_.CountBatch(work.membership->rows);
  if (work.entry_point == nullptr || !work.entry_point->onnx()) {
    return IssueOnDevice(id, lane, waits, work.operations);
  }
  return Launch(std::make_unique<Batch>(std::vector<Batch::Member>{{id, &work}}, nullptr), lane,
                waits);
}

hal::Ticket Executor::IssueOnDevice(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits,
                                    std::span<const hal::Operation> operations,
                                    std::string_view label) {
  recorder_.Board(id, *entries_.at(id).work);
  const hal::Ticket ticket = recorder_.Issue(lane, waits, operations);
  last_issued_[ticket.lane] = ticket.sequence;
  if (tracer_) tracer_->Issued(id, ticket, std::string(label), now_);
  return ticket;
}

uint32_t Executor::Admit(uint64_t leader, uint32_t rows) {
  const Work& work = *entries_.at(leader).work;
  return work.entry_point->onnx() ? rows : buckets_.Admit(work, rows);
}

hal::Ticket Executor::IssueBatch(const scheduler::Batcher::Batch& calls, uint32_t lane) {
  issued_ = true;
  std::vector<Batch::Member> members;
  for (const uint64_t id : calls.members) {
    Entry& entry = entries_.at(id);
    entry.issued = now_;
    Count(entry, true);
    meter_.Start(entry.mark, now_);
    entry.batch_rows = calls.rows;
    entry.joined = !members.empty();
    members.push_back({id, entry.work.get()});
  }
  meter_.CountBatch(calls.rows);
  const Work& leader = *members.front().work;
  auto bucket = leader.entry_point->onnx() ? nullptr : buckets_.Find(leader, calls.rows);
  return Launch(std::make_unique<Batch>(std::move(members), std::move(bucket)), lane);
}

hal::Ticket Executor::Launch(std::unique_ptr<Batch> batch, uint32_t lane,
                             std::span<const hal::Ticket> waits) {
  for (const Batch::Member& member : std::span(batch->members()).subspan(1)) {
    recorder_.Board(member.id, *member.work);
  }
  const hal::Ticket ticket =
      IssueOnDevice(batch->members().front().id, lane, waits, batch->operations());
  batches_[{ticket.lane, ticket.sequence}] = std::move(batch);
  return ticket;
}

void Executor::Complete(const hal::Completion& completion) {
  last_ended_[completion.ticket.lane] = completion.ticket.sequence;
  if (tracer_) tracer_->Ended(completion, now_);
  if (!steps_.empty() && CompleteStep(completion)) return;
  auto found = batches_.extract({completion.ticket.lane, completion.ticket.sequence});
  if (!found) return scheduler_.Complete(completion, now_);
  Batch& batch = *found.mapped();
  // A device that chains work fails only by being lost. On any other, the lane stays the batch's.
  if (!batch.Conclude(completion.status, !device_.info().capabilities.chains_work)) {
    Launch(std::move(found.mapped()), completion.ticket.lane);
    return;
  }
  absl::InlinedVector<absl::Status, 8> each;
  for (hal::ModelOutcome& outcome : batch.outcomes()) {
    Entry& entry = entries_.at(batch.members()[each.size()].id);
    each.push_back(outcome.status);
    if (outcome.returned.empty()) continue;
    entry.outcome = std::make_unique<hal::ModelOutcome>(std::move(outcome));
  }
  scheduler_.Complete(completion, now_, each);
}

void Executor::Finish(uint64_t id, const absl::Status& status) {
  // Its memory is let go first, so that a client which sees the reply can allocate it again.
  Entry entry = std::move(entries_.extract(id).mapped());
  Count(entry, false);
  if (entry.mark.tenant != nullptr) {
    meter_.Finish(entry.mark, status.code(), entry.arrived, scheduler_.SubmissionOf(id).ready,
                  now_);
  }
  if (entry.account != nullptr) quotas_.Discharge(*entry.account);
  if (entry.work->resident) residency_.Leave(*entry.work->resident, id);
  recorder_.Finish(id);
  if (tracer_) Record(*tracer_, id, entry, &status);
  entry.steps = nullptr;
  if (!running_.empty()) SayRunning(id, "");
  if (entry.ended) background_.Defer([ended = entry.ended, status] { Settle(*ended, status); });
  if (entry.guards != 0) PassGate(entry.guards, status);
  if (entry.work->submission.has_allocate() && entry.work->pooled) {
    Pool::Pooled& buffer = *entry.work->buffers.front()->pooled;
    buffer.failure = buffer.extent ? absl::OkStatus() : status;
  }
  const bool invoked = std::exchange(entry.work, nullptr)->invoke.has_value();
  if (invoked && status.ok()) {
    internal::Execution execution;
    execution.set_queued_nanoseconds(
        std::chrono::nanoseconds(entry.issued - entry.arrived).count());
    execution.set_running_nanoseconds(std::chrono::nanoseconds(now_ - entry.issued).count());
    execution.set_rows(entry.batch_rows);
    execution.set_joined(entry.joined);
    if (entry.outcome) Describe(*entry.outcome, execution);
    hooks_.executed(id, std::move(execution),
                    entry.outcome ? std::move(entry.outcome->file) : UniqueFd());
  } else if ((id & kOwnId) == 0) {
    hooks_.reply(id, status, nullptr);
  }
  if (entry.listener != nullptr) entry.listener->Finished(id, status);
}

}  // namespace shunter::worker
