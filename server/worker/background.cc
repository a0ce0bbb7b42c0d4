#include "server/worker/background.h"

namespace shunter::worker {

Background::~Background() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  due_.clear();
}

void Background::Return(std::function<void()> continuation) {
  const std::lock_guard lock(mutex_);
  if (closing_) return;
  due_.push_back(std::move(continuation));
  any_due_ = true;
  wake_();
}

bool Background::Deliver() {
  if (!any_due_) return false;
  std::vector<std::function<void()>> due;
  {
    const std::lock_guard lock(mutex_);
    any_due_ = false;
    due.swap(due_);
  }
  for (const std::function<void()>& continuation : due) continuation();
  return !due.empty();
}

}  // namespace shunter::worker
