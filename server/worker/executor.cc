#include "server/worker/executor.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/module/needs.h"
#include "server/module/planner.h"
#include "server/worker/validator.h"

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

void SetProgram(Work& work, const std::shared_ptr<Program>& program) {
  work.program = program;
  for (hal::Operation& operation : work.operations) {
    if (auto* run = std::get_if<hal::Run>(&operation)) run->executable = program->executable.get();
  }
  work.ready = true;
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
  return submission.has_copy() || submission.has_fill() ? scheduler::WorkKind::kCopy
                                                        : scheduler::WorkKind::kNone;
}

}  // namespace

Time DeadlineAfter(Time now, uint64_t timeout_microseconds) {
  // About a century. Anything longer would overflow the clock, and is as good as no limit.
  constexpr uint64_t kLongestTimeout = uint64_t{3} << 50;
  if (timeout_microseconds == 0 || timeout_microseconds > kLongestTimeout) return kNever;
  return now + std::chrono::microseconds(timeout_microseconds);
}

Executor::Executor(hal::Device& device, Hooks hooks)
    : device_(device),
      hooks_(std::move(hooks)),
      background_(hooks_.wake),
      programs_(device, background_),
      buckets_(device, background_, programs_),
      loans_(device, background_),
      scheduler_(device.info().capabilities, *this) {}

void Executor::Handle(internal::Request request, Time now, Listener* listener) {
  now_ = now;
  switch (request.kind_case()) {
    case internal::Request::kLoadModule:
      LoadModule(request.id(), request.load_module());
      break;
    case internal::Request::kUnloadModule:
      programs_.Unload(request.unload_module());
      buckets_.Unload(request.unload_module());
      loans_.DropIdle();
      break;
    case internal::Request::kCreateBuffer:
      CreateBuffer(request.id(), request.create_buffer());
      break;
    case internal::Request::kReleaseBuffer:
      buffers_.erase(request.release_buffer());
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
    default:
      hooks_.reply(request.id(), absl::UnimplementedError("the worker does not know this request"),
                   nullptr);
      break;
  }
}

bool Executor::Step(Time now) {
  now_ = now;
  const bool delivered = background_.Deliver();
  completions_.clear();
  if (scheduler_.device_busy()) device_.Poll(completions_);
  for (const hal::Completion& completion : completions_) Complete(completion);
  issued_ = false;
  scheduler_.Run(now);
  if (!barred_.empty()) FailBarred(now);
  return delivered || issued_ || !completions_.empty();
}

void Executor::LoadModule(uint64_t id, const internal::LoadModule& request) {
  programs_.Load(request, hooks_.take_fd()).Then([this, id](const auto& loaded) {
    hooks_.reply(id, loaded.status(), nullptr);
  });
}

void Executor::CreateBuffer(uint64_t id, const internal::CreateBuffer& create) {
  using Result = absl::StatusOr<std::shared_ptr<Buffer>>;
  const bool imports = create.imported() != local::v1::Memory::KIND_UNSPECIFIED;
  auto fd = std::make_shared<absl::StatusOr<UniqueFd>>(imports ? hooks_.take_fd() : UniqueFd());
  background_.Run(
      Background::Kind::kMemory,
      [this, fd, create]() -> Result {
        RETURN_IF_ERROR(fd->status());
        if (census_.use_count() > (create.staging() ? kMaxBuffersWithStaging : kMaxBuffers)) {
          return absl::ResourceExhaustedError(
              absl::StrCat("the device has its limit of ", kMaxBuffers,
                           " buffers, counting released ones that work still uses"));
        }
        ASSIGN_OR_RETURN(auto buffer, Buffer::Create(device_, create, (*fd)->get()));
        buffer->census = census_;
        return background_.Share(std::move(buffer));
      },
      [this, id, handle = create.handle()](const Result& buffer) {
        hooks_.reply(id, buffer.status(), buffer.ok() ? buffer->get() : nullptr);
        if (buffer.ok()) buffers_[handle] = *buffer;
      });
}

void Executor::Submit(uint64_t id, internal::Submit& submit, Time now, Listener* listener) {
  const v1::Submission& given = submit.submission();
  scheduler::Submission submission = {.id = id,
                                      .queue = given.queue(),
                                      .priority = submit.priority(),
                                      .waits = ToPoints(given.waits()),
                                      .signals = ToPoints(given.signals()),
                                      .deadline = DeadlineAfter(now, given.timeout_microseconds())};
  if (submit.relayed()) return SubmitRelayed(std::move(submission), listener);
  auto work = std::make_shared<Work>();
  work->submission = std::move(*submit.mutable_submission());
  work->module = submit.module();
  if (submit.has_invoke()) work->invoke = std::move(*submit.mutable_invoke());
  if (!submit.has_refusal()) return Submit(std::move(submission), std::move(work), listener);
  Enqueue(std::move(submission), std::move(work), listener);
  scheduler_.Prepared(id, ipc::FromMessage(submit.refusal()));
}

void Executor::Submit(scheduler::Submission submission, std::shared_ptr<Work> work,
                      Listener* listener) {
  const uint64_t id = submission.id;
  Prepare(id, Enqueue(std::move(submission), std::move(work), listener));
}

Work& Executor::Enqueue(scheduler::Submission submission, std::shared_ptr<Work> work,
                        Listener* listener) {
  submission.kind = KindOf(work->submission);
  Entry& entry = entries_[submission.id] = {std::move(work), listener, now_};
  // A queue's work may wait for long on a timeline, so it counts only once it is issued.
  if (submission.queue == 0) {
    submission.queue = kOwnQueue | submission.id;
    Count(entry, true);
  }
  scheduler_.Submit(std::move(submission));
  return *entry.work;
}

void Executor::Prepare(uint64_t id, Work& work) {
  if (work.script != nullptr) {
    scheduler_.PreparedInSteps(id, work.membership);
  } else if (work.ready) {
    scheduler_.Prepared(id, absl::OkStatus(), work.membership);
  } else if (!work.submission.has_call()) {
    const absl::Status status = PrepareTransfer(work);
    work.ready = status.ok();
    scheduler_.Prepared(id, status);
  } else if (absl::Status status = PrepareCall(id, work); !status.ok()) {
    scheduler_.Prepared(id, std::move(status));
  }
}

void Executor::Count(Entry& entry, bool counted) {
  if (std::exchange(entry.counted, counted) == counted) return;
  load_ = counted ? load_ + 1 : load_ - 1;
  if (hooks_.load != nullptr) hooks_.load->store(load_, std::memory_order_relaxed);
}

void Executor::Cancel(uint64_t id) {
  if (const auto found = entries_.find(id); found != entries_.end() && found->second.gate != 0) {
    id = found->second.gate;
  }
  scheduler_.Cancel(id, absl::CancelledError("the submission was cancelled"));
}

absl::Status Executor::HoldBuffer(uint64_t handle, Work& work) {
  const auto found = buffers_.find(handle);
  if (found == buffers_.end()) {
    return absl::NotFoundError(absl::StrCat("the device has no buffer ", handle));
  }
  work.buffers.push_back(found->second);
  return absl::OkStatus();
}

absl::Status Executor::PrepareTransfer(Work& work) {
  if (work.submission.has_copy()) {
    const v1::Copy& copy = work.submission.copy();
    RETURN_IF_ERROR(HoldBuffer(copy.source(), work));
    RETURN_IF_ERROR(HoldBuffer(copy.destination(), work));
    ASSIGN_OR_RETURN(work.operations.emplace_back(),
                     ValidateCopy(copy, *work.buffers[0], *work.buffers[1]));
  } else if (work.submission.has_fill()) {
    const v1::Fill& fill = work.submission.fill();
    RETURN_IF_ERROR(HoldBuffer(fill.buffer(), work));
    ASSIGN_OR_RETURN(work.operations.emplace_back(), ValidateFill(fill, *work.buffers[0]));
  }
  return absl::OkStatus();
}

absl::Status Executor::PrepareCall(uint64_t id, Work& work) {
  const v1::Call& call = work.submission.call();
  for (const v1::Binding& input : call.inputs()) RETURN_IF_ERROR(HoldBuffer(input.buffer(), work));
  for (const v1::Binding& output : call.outputs()) {
    if (work.invoke && output.buffer() == 0) {
      work.buffers.emplace_back();
    } else {
      RETURN_IF_ERROR(HoldBuffer(output.buffer(), work));
    }
  }
  Eventual<LoadedModule>* module = programs_.FindModule(work.module);
  if (module == nullptr) {
    return absl::UnavailableError("the module is no longer on the device; try again");
  }
  module->Then([this, id](const Eventual<LoadedModule>::Result& loaded) {
    absl::Status status = loaded.ok() ? PrepareProgram(id, *loaded) : loaded.status();
    if (!status.ok()) scheduler_.Prepared(id, std::move(status));
  });
  return absl::OkStatus();
}

absl::Status Executor::PrepareProgram(uint64_t id, const std::shared_ptr<LoadedModule>& module) {
  // It may be cancelled while its module loads, and again while its program is prepared.
  const auto found = entries_.find(id);
  if (found == entries_.end()) return absl::OkStatus();
  Work& work = *found->second.work;
  const v1::Call& call = work.submission.call();
  ASSIGN_OR_RETURN(work.entry_point, module->file->FindEntryPoint(call.entry_point()));
  const module::EntryPoint& entry_point = *work.entry_point;
  ASSIGN_OR_RETURN(work.call, ValidateCall(call, entry_point, work.buffers,
                                           work.invoke ? &*work.invoke : nullptr));
  work.loaded = module;
  work.operations = std::move(work.call.operations);
  if (!module->scripts.empty() && !entry_point.onnx()) {
    ASSIGN_OR_RETURN(const module::v1::Program* chosen,
                     module::ChooseProgram(entry_point, work.call.layout, device_.info().target));
    if (const auto script = module->scripts.find(chosen); script != module->scripts.end()) {
      work.script = &script->second;
      work.membership = module->batching.in_steps;
      work.ready = true;
      scheduler_.PreparedInSteps(id, work.membership);
      return absl::OkStatus();
    }
  }
  work.membership = module->batching.Join(entry_point, work.call);
  if (entry_point.onnx()) {
    if (!module->models.contains(&entry_point)) {
      return WithContext(absl::FailedPreconditionError(module::kNoOnnxHere), entry_point.label());
    }
    work.ready = true;
    scheduler_.Prepared(id, absl::OkStatus(), work.membership);
    return absl::OkStatus();
  }
  programs_.FindProgram(module, entry_point, work.call.layout, work.interest)
      ->Then([this, id, membership = work.membership](const Eventual<Program>::Result& program) {
        const auto waiting = entries_.find(id);
        if (waiting != entries_.end() && program.ok()) SetProgram(*waiting->second.work, *program);
        scheduler_.Prepared(id, program.status(), membership);
      });
  if (work.membership && !work.membership->key.empty()) buckets_.Anticipate(work);
  return absl::OkStatus();
}

hal::Ticket Executor::Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) {
  issued_ = true;
  Entry& entry = entries_.at(id);
  if (!entry.stepper) entry.issued = now_;
  Count(entry, true);
  const Work& work = *entry.work;
  if (work.script != nullptr) return IssueStep(id, entry, lane);
  if (work.entry_point == nullptr || !work.entry_point->onnx()) {
    return device_.Issue(lane, waits, work.operations);
  }
  return Launch(std::make_unique<Batch>(std::vector<Batch::Member>{{id, &work}}, nullptr), lane,
                waits);
}

hal::Ticket Executor::IssueStep(uint64_t id, Entry& entry, uint32_t lane) {
  if (!entry.stepper) {
    const auto ready = [this, id](const absl::Status& status) {
      const Stepper& stepper = *entries_.at(id).stepper;
      if (status.ok() && !(stepper.last() && stepper.operations().empty())) {
        scheduler_.Resume(id);
      } else {
        scheduler_.Conclude(id, status);
      }
    };
    entry.stepper = std::make_shared<Stepper>(entry.work, programs_, loans_, ready);
  }
  const hal::Ticket ticket = device_.Issue(lane, {}, entry.stepper->operations());
  if (!entry.stepper->last()) steps_[{ticket.lane, ticket.sequence}] = id;
  return ticket;
}

bool Executor::CompleteStep(const hal::Completion& completion) {
  const auto step = steps_.extract({completion.ticket.lane, completion.ticket.sequence});
  if (!step || !completion.status.ok()) return false;
  if (scheduler_.Pause(completion.ticket)) entries_.at(step.mapped()).stepper->Advance();
  return true;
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
    entry.batch_rows = calls.rows;
    entry.joined = !members.empty();
    members.push_back({id, entry.work.get()});
  }
  const Work& leader = *members.front().work;
  auto bucket = leader.entry_point->onnx() ? nullptr : buckets_.Find(leader, calls.rows);
  return Launch(std::make_unique<Batch>(std::move(members), std::move(bucket)), lane);
}

hal::Ticket Executor::Launch(std::unique_ptr<Batch> batch, uint32_t lane,
                             std::span<const hal::Ticket> waits) {
  const hal::Ticket ticket = device_.Issue(lane, waits, batch->operations());
  batches_[{ticket.lane, ticket.sequence}] = std::move(batch);
  return ticket;
}

void Executor::Complete(const hal::Completion& completion) {
  if (!steps_.empty() && CompleteStep(completion)) return;
  auto found = batches_.extract({completion.ticket.lane, completion.ticket.sequence});
  if (!found) return scheduler_.Complete(completion);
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
  scheduler_.Complete(completion, each);
}

void Executor::Finish(uint64_t id, const absl::Status& status) {
  // Its memory is let go first, so that a client which sees the reply can allocate it again.
  Entry entry = std::move(entries_.extract(id).mapped());
  Count(entry, false);
  entry.stepper = nullptr;
  if (entry.guards != 0) PassGate(entry.guards, status);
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
