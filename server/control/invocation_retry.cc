// An invocation whose device has lost its worker.
#include <algorithm>

#include "server/control/invocation.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

bool HasHostEffects(const google::protobuf::RepeatedPtrField<module::v1::Command>& commands) {
  return std::any_of(commands.begin(), commands.end(), [](const module::v1::Command& command) {
    return command.has_host_call() || command.has_read_file() || command.has_write_file() ||
           HasHostEffects(command.if_().then()) || HasHostEffects(command.if_().else_()) ||
           HasHostEffects(command.while_().body());
  });
}

}  // namespace

bool Invocation::IsRepeatable() const {
  const auto& programs = entry_point_->manifest().programs();
  const auto in_buffer = [](const Place& place) { return place.buffer != nullptr; };
  return !call_.sequence && std::ranges::none_of(call_.inputs, in_buffer, &Input::place) &&
         std::ranges::none_of(call_.output_places, in_buffer) &&
         std::none_of(programs.begin(), programs.end(),
                      [](const auto& program) { return HasHostEffects(program.commands()); });
}

bool Invocation::DeservesRetry() {
  // With outputs, it failed after it had run.
  if (!link_.worker || link_.worker->health().ok() || retries_ == kMaxRetries ||
      response_.outputs_size() > 0 || !IsRepeatable()) {
    return false;
  }
  const uint64_t culprit = link_.worker->culprit().id;
  const std::lock_guard lock(mutex_);
  return !cancelled_ && (sent_as_ == 0 || sent_as_ != culprit);
}

void Invocation::Retry() {
  ++retries_;
  {
    const std::lock_guard lock(mutex_);
    sent_as_ = 0;
  }
  link_ = {};
  state_.reset();
  claim_.reset();
  if (const absl::Status chosen = ChooseDevice(); !chosen.ok()) return Finish(chosen);
  AwaitWorker();
}

void Invocation::AwaitWorker() {
  Time deadline = call_.deadline;
  if (const uint64_t timeout = call_.timeout_microseconds; timeout != 0) {
    const uint64_t longest = std::chrono::microseconds(kLongestWaitForWorker).count();
    deadline =
        std::min(deadline, Clock::now() + std::chrono::microseconds(std::min(timeout, longest)));
  }
  device_->WhenReady(deadline, [self = shared_from_this(),
                                deadline](const absl::StatusOr<Link>& link) {
    if (!link.ok()) {
      const bool late = Clock::now() >= deadline;
      return self->Finish(late ? absl::DeadlineExceededError(link.status().message())
                               : link.status());
    }
    if (const absl::Status admitted = self->device_->CheckAdmits(*self->module_); !admitted.ok()) {
      return self->Finish(admitted);
    }
    self->link_ = *link;
    // With no sequence there is no turn to wait for.
    self->TakeState().IgnoreError();
    self->Begin();
  });
}

}  // namespace shunter::control
