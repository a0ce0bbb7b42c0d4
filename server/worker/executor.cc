#include "server/worker/executor.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "server/worker/validator.h"

namespace shunter::worker {
namespace {

std::vector<scheduler::Point> ToPoints(
    const google::protobuf::RepeatedPtrField<v1::TimelinePoint>& points) {
  std::vector<scheduler::Point> converted;
  converted.reserve(points.size());
  for (const v1::TimelinePoint& point : points) {
    converted.push_back({point.timeline(), point.value()});
  }
  return converted;
}

scheduler::Submission Schedule(uint64_t id, const internal::Submit& submit, Time now) {
  // Handles and request ids both stay below this bit.
  constexpr uint64_t kOwnQueue = uint64_t{1} << 63;
  // About a century. Anything longer would overflow the clock, and is as good as no limit.
  constexpr uint64_t kLongestTimeout = uint64_t{3} << 50;
  const v1::Submission& submission = submit.submission();
  const uint64_t timeout = submission.timeout_microseconds();
  using scheduler::WorkKind;
  return {
      .id = id,
      .queue = submission.queue() != 0 ? submission.queue() : kOwnQueue | id,
      .priority = submit.priority(),
      .kind = submission.has_call()                            ? WorkKind::kCompute
              : submission.has_copy() || submission.has_fill() ? WorkKind::kCopy
                                                               : WorkKind::kNone,
      .waits = ToPoints(submission.waits()),
      .signals = ToPoints(submission.signals()),
      .deadline = timeout == 0 || timeout > kLongestTimeout
                      ? kNever
                      : now + std::chrono::microseconds(timeout),
  };
}

}  // namespace

Executor::Executor(hal::Device& device, Hooks hooks)
    : device_(device),
      hooks_(std::move(hooks)),
      background_(hooks_.wake),
      programs_(device, background_),
      scheduler_(device.info().capabilities, *this) {}

void Executor::Handle(internal::Request request, Time now) {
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
      Submit(request.id(), *request.mutable_submit(), now);
      break;
    case internal::Request::kCancel:
      scheduler_.Cancel(request.cancel(), absl::CancelledError("the submission was cancelled"));
      break;
    case internal::Request::kUpdateTimeline: {
      const internal::UpdateTimeline& update = request.update_timeline();
      scheduler_.Advance(update.handle(), update.value());
      if (update.has_failure())
        scheduler_.Fail(update.handle(), ipc::FromMessage(update.failure()));
      break;
    }
    case internal::Request::kForgetTimeline:
      scheduler_.Forget(request.forget_timeline());
      break;
    case internal::Request::KIND_NOT_SET:
      hooks_.reply(request.id(), absl::UnimplementedError("the worker does not know this request"));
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
    hooks_.reply(id, file.status());
    return;
  }
  programs_.Load(key, *std::move(file)).Then([this, id](const auto& loaded) {
    hooks_.reply(id, loaded.status());
  });
}

void Executor::CreateBuffer(uint64_t id, const internal::CreateBuffer& create) {
  using Result = absl::StatusOr<std::shared_ptr<Buffer>>;
  std::shared_ptr<absl::StatusOr<UniqueFd>> memfd;
  if (create.staging()) memfd = std::make_shared<absl::StatusOr<UniqueFd>>(hooks_.take_fd());
  background_.Run(
      Background::Kind::kMemory,
      [this, memfd, size = create.size()]() -> Result {
        if (memfd) RETURN_IF_ERROR(memfd->status());
        ASSIGN_OR_RETURN(
            std::unique_ptr<Buffer> buffer,
            memfd ? Buffer::Stage(device_, (*memfd)->get()) : Buffer::Allocate(device_, size));
        return background_.Share(std::move(buffer));
      },
      [this, id, handle = create.handle()](const Result& buffer) {
        if (buffer.ok()) buffers_[handle] = *buffer;
        hooks_.reply(id, buffer.status());
      });
}

void Executor::Submit(uint64_t id, internal::Submit& submit, Time now) {
  scheduler_.Submit(Schedule(id, submit, now));
  Work& work = work_[id];
  work.submission = std::move(*submit.mutable_submission());
  if (submit.has_refusal()) {
    scheduler_.Prepared(id, ipc::FromMessage(submit.refusal()));
  } else if (!work.submission.has_call()) {
    scheduler_.Prepared(id, PrepareTransfer(work));
  } else if (absl::Status status = PrepareCall(id, submit.module(), work); !status.ok()) {
    scheduler_.Prepared(id, std::move(status));
  }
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

absl::Status Executor::PrepareCall(uint64_t id, uint64_t module_key, Work& work) {
  const v1::Call& call = work.submission.call();
  for (const v1::Binding& input : call.inputs()) RETURN_IF_ERROR(HoldBuffer(input.buffer(), work));
  for (const v1::Binding& output : call.outputs()) {
    RETURN_IF_ERROR(HoldBuffer(output.buffer(), work));
  }
  Eventual<LoadedModule>* module = programs_.FindModule(module_key);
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
  const auto found = work_.find(id);
  if (found == work_.end()) return absl::OkStatus();
  Work& work = found->second;
  const v1::Call& call = work.submission.call();
  ASSIGN_OR_RETURN(const module::EntryPoint* entry_point,
                   module->file->FindEntryPoint(call.entry_point()));
  ASSIGN_OR_RETURN(ValidCall valid, ValidateCall(call, *entry_point, work.buffers));
  work.operations = std::move(valid.operations);
  programs_.FindProgram(module, *entry_point, valid.layout)
      ->Then([this, id](const Eventual<Program>::Result& program) {
        const auto waiting = work_.find(id);
        if (waiting != work_.end() && program.ok()) waiting->second.program = *program;
        scheduler_.Prepared(id, program.status());
      });
  return absl::OkStatus();
}

hal::Ticket Executor::Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) {
  Work& work = work_.at(id);
  for (hal::Operation& operation : work.operations) {
    if (auto* run = std::get_if<hal::Run>(&operation)) {
      run->executable = work.program->executable.get();
    }
  }
  issued_ = true;
  return device_.Issue(lane, waits, work.operations);
}

void Executor::Finish(uint64_t id, const absl::Status& status) {
  // Its memory is let go first, so that a client which sees the reply can allocate it again.
  work_.erase(id);
  hooks_.reply(id, status);
}

}  // namespace shunter::worker
