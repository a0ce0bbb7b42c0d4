#include "server/worker/steps.h"

namespace shunter::worker {

std::span<const hal::Operation> Steps::TakeStep() {
  issued_ = true;
  if (!std::exchange(started_, true)) task_.handle().resume();
  taken_ = issuer_ != nullptr;
  return taken_ ? operations_ : std::span<const hal::Operation>();
}

void Steps::Ended() {
  issued_ = false;
  if (std::exchange(taken_, false)) return Drive(std::exchange(issuer_, nullptr));
  Announce();
}

void Steps::EndWait(std::coroutine_handle<> task) {
  if (hooks_.waited && !doing_.empty()) hooks_.waited(doing_);
  Drive(task);
}

void Steps::Drive(std::coroutine_handle<> task) {
  doing_.clear();
  task.resume();
  if (!issued_) Announce();
}

void Steps::Announce() {
  const std::shared_ptr<Steps> self = shared_from_this();
  if (task_.handle().done()) {
    const absl::Status result = task_.await_resume();
    // What the task holds goes before anybody hears of its end.
    task_ = {};
    hooks_.conclude(result);
  } else if (issuer_) {
    hooks_.ready();
  }
}

}  // namespace shunter::worker
