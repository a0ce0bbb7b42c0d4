#include "server/worker/executor.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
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
      scheduler_(device.info().capabilities, *this) {}

void Executor::Handle(internal::Request request, Time now, Listener* listener) {
  switch (request.kind_case()) {
    case internal::Request::kLoadModule:
      LoadModule(request.id(), request.load_module());
      break;
    case internal::Request::kUnloadModule:
      programs_.Unload(request.unload_module());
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
  const bool delivered = background_.Deliver();
  completions_.clear();
  if (scheduler_.device_busy()) device_.Poll(completions_);
  for (const hal::Completion& completion : completions_) scheduler_.Complete(completion);
  issued_ = false;
  scheduler_.Run(now);
  return delivered || issued_ || !completions_.empty();
}

void Executor::LoadModule(uint64_t id, uint64_t key) {
  absl::StatusOr<UniqueFd> file = hooks_.take_fd();
  if (!file.ok()) {
    hooks_.reply(id, file.status(), nullptr);
    return;
  }
  programs_.Load(key, *std::move(file)).Then([this, id](const auto& loaded) {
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
  auto work = std::make_shared<Work>();
  work->submission = std::move(*submit.mutable_submission());
  work->module = submit.module();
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
  if (submission.queue == 0) submission.queue = kOwnQueue | submission.id;
  Entry& entry = entries_[submission.id] = {std::move(work), listener};
  scheduler_.Submit(std::move(submission));
  return *entry.work;
}

void Executor::Prepare(uint64_t id, Work& work) {
  if (work.ready) {
    scheduler_.Prepared(id, absl::OkStatus());
  } else if (!work.submission.has_call()) {
    const absl::Status status = PrepareTransfer(work);
    work.ready = status.ok();
    scheduler_.Prepared(id, status);
  } else if (absl::Status status = PrepareCall(id, work); !status.ok()) {
    scheduler_.Prepared(id, std::move(status));
  }
}

void Executor::Cancel(uint64_t id) {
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
    RETURN_IF_ERROR(HoldBuffer(output.buffer(), work));
  }
  Eventual<LoadedModule>* module = programs_.FindModule(work.module);
  if (module == nullptr) {
    return absl::UnavailableError("the module could not be put on the device; try again");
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
  ASSIGN_OR_RETURN(const module::EntryPoint* entry_point,
                   module->file->FindEntryPoint(call.entry_point()));
  ASSIGN_OR_RETURN(ValidCall valid, ValidateCall(call, *entry_point, work.buffers));
  work.operations = std::move(valid.operations);
  programs_.FindProgram(module, *entry_point, valid.layout, work.interest)
      ->Then([this, id](const Eventual<Program>::Result& program) {
        const auto waiting = entries_.find(id);
        if (waiting != entries_.end() && program.ok()) SetProgram(*waiting->second.work, *program);
        scheduler_.Prepared(id, program.status());
      });
  return absl::OkStatus();
}

hal::Ticket Executor::Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) {
  issued_ = true;
  return device_.Issue(lane, waits, entries_.at(id).work->operations);
}

void Executor::Finish(uint64_t id, const absl::Status& status) {
  // Its memory is let go first, so that a client which sees the reply can allocate it again.
  Listener* const listener = entries_.extract(id).mapped().listener;
  if ((id & kOwnId) == 0) hooks_.reply(id, status, nullptr);
  if (listener != nullptr) listener->Finished(id, status);
}

}  // namespace shunter::worker
