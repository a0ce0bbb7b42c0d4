#include "server/worker/routine.h"

#include "server/worker/client_file.h"
#include "server/worker/stepper.h"

namespace shunter::worker {
namespace {

absl::Status CheckUnallocated(const Pool::Pooled& buffer) {
  if (!buffer.extent) return absl::OkStatus();
  return absl::FailedPreconditionError("the pooled buffer has memory already");
}

Task FindRoom(Performer& performer, Pool::Pooled& buffer) {
  Pool& pool = performer.services.pool;
  absl::Status grown;
  while (true) {
    while (pool.frozen()) (co_await performer.steps.Await(pool.frozen(), "memory")).IgnoreError();
    // Even an attempt to grow that has failed may have made room.
    buffer.extent = pool.Carve(buffer.size());
    if (buffer.extent) co_return absl::OkStatus();
    CO_RETURN_IF_ERROR(WithContext(grown, "cannot allocate " + FormatBytes(buffer.size())));
    grown = (co_await performer.steps.Await(pool.Grow(buffer.size()), "memory")).status();
  }
}

Task AllocatePooled(Performer& performer, Pool::Pooled& buffer) {
  CO_RETURN_IF_ERROR(CheckUnallocated(buffer));
  // The buffer gets it only once it is zeroed, whatever becomes of this submission.
  Pool::Pooled fresh(buffer.size());
  if (buffer.account != nullptr) {
    CO_ASSIGN_OR_RETURN(fresh.charge, buffer.account->TakeMemory(buffer.size()));
  }
  CO_RETURN_IF_ERROR(co_await FindRoom(performer, fresh));
  performer.Add(hal::Clear{{&fresh, 0, fresh.size()}});
  CO_RETURN_IF_ERROR(co_await performer.Step());
  CO_RETURN_IF_ERROR(CheckUnallocated(buffer));
  buffer.extent = std::move(fresh.extent);
  buffer.charge = std::move(fresh.charge);
  co_return absl::OkStatus();
}

absl::Status FreePooled(Pool::Pooled& buffer) {
  buffer.charge = nullptr;
  if (std::exchange(buffer.extent, nullptr)) return absl::OkStatus();
  return absl::FailedPreconditionError("the pooled buffer has no memory to free");
}

}  // namespace

Task RunInSteps(Steps& steps, const Services& services, std::shared_ptr<const Work> work) {
  Performer performer(steps, services, work->pooled);
  const v1::Submission& submission = work->submission;
  if (work->script != nullptr) {
    Stepper stepper(performer, *work);
    co_return co_await stepper.Run();
  }
  if (submission.has_free()) co_return FreePooled(*work->buffers.front()->pooled);
  if (submission.has_allocate()) {
    co_return co_await AllocatePooled(performer, *work->buffers.front()->pooled);
  }
  if (submission.has_read_file()) {
    CO_RETURN_IF_ERROR(co_await ReadFromFile(performer, work->file,
                                             submission.read_file().position(), work->file_span));
  } else if (submission.has_write_file()) {
    CO_RETURN_IF_ERROR(co_await WriteToFile(performer, work->file,
                                            submission.write_file().position(), work->file_span));
  }
  for (const hal::Operation& operation : work->operations) performer.Add(operation);
  co_return co_await performer.LastStep();
}

}  // namespace shunter::worker
