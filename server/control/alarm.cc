#include "server/control/alarm.h"

#include <utility>

namespace shunter::control {

Alarm::Alarm(std::function<void()> ring) : ring_(std::move(ring)), thread_([this] { Run(); }) {}

Alarm::~Alarm() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Alarm::Set(Time time) {
  const std::lock_guard lock(mutex_);
  if (time >= due_) return;
  due_ = time;
  changed_.notify_one();
}

void Alarm::Run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const Time due = due_;
    if (due == kNever) {
      changed_.wait(lock);
    } else if (Clock::now() < due) {
      changed_.wait_until(lock, due);
    } else {
      due_ = kNever;
      lock.unlock();
      ring_();
      lock.lock();
    }
  }
}

}  // namespace shunter::control
