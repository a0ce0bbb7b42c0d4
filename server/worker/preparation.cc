// An executor's way from a submission's message to Work that is ready.
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/submission.h"
#include "server/module/needs.h"
#include "server/module/planner.h"
#include "server/worker/executor.h"
#include "server/worker/validator.h"

namespace shunter::worker {
namespace {

void SetProgram(Work& work, const std::shared_ptr<Program>& program) {
  work.program = program;
  for (hal::Operation& operation : work.operations) {
    if (auto* run = std::get_if<hal::Run>(&operation)) run->executable = program->executable.get();
  }
}

bool HasCallback(const Work& work) {
  return std::ranges::any_of(work.attachments,
                             [](const auto& each) { return each.second->callback != nullptr; });
}

}  // namespace

void Executor::Prepare(uint64_t id, Work& work) {
  if (work.ready && work.resident) {
    if (work.resident->open() != work.loaded) return Shelve(id);
    residency_.Join(*work.resident, id);
  }
  if (work.ready) return Ready(id, work);
  const bool calls = work.submission.has_call();
  absl::Status status = calls ? PrepareCall(id, work) : PrepareTransfer(work);
  if (!status.ok()) return scheduler_.Prepared(id, std::move(status));
  if (!calls) Ready(id, work);
}

void Executor::Ready(uint64_t id, Work& work) {
  work.ready = true;
  if (work.in_steps) return scheduler_.PreparedInSteps(id, work.membership);
  scheduler::Estimates* estimates =
      work.estimates ? &(*work.estimates)[scheduler_.SubmissionOf(id).priority] : nullptr;
  scheduler_.Prepared(id, absl::OkStatus(), work.membership, estimates);
}

absl::Status Executor::HoldBuffer(uint64_t handle, Work& work) {
  ASSIGN_OR_RETURN(work.buffers.emplace_back(), buffers_.FindBuffer(handle));
  work.pooled = work.pooled || work.buffers.back()->pooled != nullptr;
  return absl::OkStatus();
}

absl::Status Executor::PrepareTransfer(Work& work) {
  const v1::Submission& submission = work.submission;
  if (submission.has_copy()) {
    const v1::Copy& copy = submission.copy();
    RETURN_IF_ERROR(HoldBuffer(copy.source(), work));
    RETURN_IF_ERROR(HoldBuffer(copy.destination(), work));
    ASSIGN_OR_RETURN(work.operations.emplace_back(),
                     ValidateCopy(copy, *work.buffers[0], *work.buffers[1]));
  } else if (submission.has_fill()) {
    RETURN_IF_ERROR(HoldBuffer(submission.fill().buffer(), work));
    ASSIGN_OR_RETURN(work.operations.emplace_back(),
                     ValidateFill(submission.fill(), *work.buffers[0]));
  } else if (const v1::FileTransfer* transfer = ipc::FileTransferOf(submission)) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Buffer> file, buffers_.FindFile(transfer->file()));
    work.file = {file, file->file.get()};
    RETURN_IF_ERROR(HoldBuffer(transfer->buffer(), work));
    ASSIGN_OR_RETURN(work.file_span, ValidateFileTransfer(*transfer, *work.buffers[0]));
  } else if (submission.has_allocate() || submission.has_free()) {
    RETURN_IF_ERROR(
        HoldBuffer(submission.has_free() ? submission.free() : submission.allocate(), work));
    if (!work.pooled) {
      return absl::InvalidArgumentError("only a pooled buffer is allocated or freed on a queue");
    }
  }
  work.debug = v1::NO_DEBUGGING;
  work.in_steps = work.pooled || work.file;
  if (work.in_steps) work.membership = unlimited_;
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
  // Now, since the handles may be released while the module loads.
  for (const v1::Attachment& attachment : call.attachments()) {
    BufferTable::Result held = buffers_.FindCallback(attachment.handle());
    if (!held.ok()) held = buffers_.FindFile(attachment.handle());
    RETURN_IF_ERROR(WithContext(held.status(), "attachment " + Quote(attachment.name())));
    if (!work.attachments.emplace(attachment.name(), *held).second) {
      return absl::InvalidArgumentError("attachment " + Quote(attachment.name()) +
                                        " is given twice");
    }
  }
  work.resident = residency_.Find(work.module);
  if (!work.resident) {
    return absl::UnavailableError("the module is no longer on the device; try again");
  }
  MeetModule(id, work, false);
  return absl::OkStatus();
}

absl::Status Executor::ChooseScript(Work& work) {
  LoadedModule& module = *work.loaded;
  const v1::DebugMode debug = std::max(debug_, std::exchange(work.debug, v1::NO_DEBUGGING));
  if (work.entry_point->onnx() || (module.scripts.empty() && debug == v1::NO_DEBUGGING)) {
    return absl::OkStatus();
  }
  const hal::DeviceInfo& device = device_.info();
  ASSIGN_OR_RETURN(const module::v1::Program* chosen,
                   module::ChooseProgram(*work.entry_point, work.call.layout, device.target));
  if (const auto script = module.scripts.find(chosen); script != module.scripts.end()) {
    work.script = &script->second;
  } else if (chosen != nullptr && debug != v1::NO_DEBUGGING) {
    const auto [place, added] = module.debug_scripts.try_emplace(chosen);
    if (added) {
      place->second =
          module::Script::Of(*work.entry_point, *chosen, device.capabilities.dispatches_indirectly);
    }
    work.script = &place->second;
  }
  if (work.script != nullptr) work.debug = debug;
  return absl::OkStatus();
}

absl::Status Executor::PrepareProgram(uint64_t id, const std::shared_ptr<LoadedModule>& module) {
  const std::shared_ptr<Work>& shared = entries_.at(id).work;
  Work& work = *shared;
  const v1::Call& call = work.submission.call();
  ASSIGN_OR_RETURN(work.entry_point, module->file->FindEntryPoint(call.entry_point()));
  const module::EntryPoint& entry_point = *work.entry_point;
  ASSIGN_OR_RETURN(work.call, ValidateCall(call, entry_point, work.buffers,
                                           work.invoke ? &*work.invoke : nullptr));
  const auto wanted = module->attachments.find(&entry_point);
  if (wanted != module->attachments.end() || !work.attachments.empty()) {
    const module::Attachments none;
    RETURN_IF_ERROR(
        WithContext(ValidateAttachments(wanted != module->attachments.end() ? wanted->second : none,
                                        work.attachments),
                    entry_point.label()));
  }
  work.loaded = module;
  work.operations = std::move(work.call.operations);
  RETURN_IF_ERROR(ChooseScript(work));
  work.in_steps = work.script != nullptr || work.pooled;
  if (!work.in_steps) {
    work.membership = module->batching.Join(entry_point, work.call);
    work.estimates = durations_.Find(work.module, entry_point, work.call.layout);
  } else {
    // A client that is slow to return must not use up the instances of the module's other callers.
    const bool free = HasCallback(work) || (work.script == nullptr && !module->batching.policy);
    work.membership = free ? unlimited_ : module->batching.in_steps;
  }
  if (entry_point.onnx() && !module->models.contains(&entry_point)) {
    return WithContext(absl::FailedPreconditionError(module::kNoOnnxHere), entry_point.label());
  }
  if (entry_point.onnx() && work.pooled) {
    return absl::InvalidArgumentError(entry_point.label() +
                                      ": an ONNX model takes no pooled buffer");
  }
  if (entry_point.onnx() || work.script != nullptr) {
    Ready(id, work);
    return absl::OkStatus();
  }
  programs_.FindProgram(module, entry_point, work.call.layout, work.interest)
      ->Then([this, id, weak = std::weak_ptr(shared)](const Eventual<Program>::Result& program) {
        // It may have been cancelled or shelved meanwhile.
        const auto waiting = entries_.find(id);
        if (waiting == entries_.end() || waiting->second.work != weak.lock()) return;
        if (!program.ok()) return scheduler_.Prepared(id, program.status());
        SetProgram(*waiting->second.work, *program);
        Ready(id, *waiting->second.work);
      });
  if (work.membership && !work.membership->key.empty()) buckets_.Anticipate(work);
  return absl::OkStatus();
}

}  // namespace shunter::worker
