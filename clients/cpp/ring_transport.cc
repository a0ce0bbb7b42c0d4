#include "clients/cpp/ring_transport.h"

#include <sched.h>

#include <cstring>

namespace shunter::client::internal {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Sleeping costs tens of microseconds, which is little beside work that takes longer than this.
constexpr Duration kSpinOnGpu = milliseconds(2);
constexpr Duration kSpinOnCpu = microseconds(50);
// For a GPU: how long a spin keeps the core before it offers it to other threads.
constexpr Duration kKeepCore = microseconds(30);
constexpr Duration kTidyInterval = milliseconds(20);
constexpr Duration kRetrySending = microseconds(200);

}  // namespace

RingTransport::RingTransport(ipc::Channel channel, bool device_needs_cores,
                             SignalFailer fail_signals)
    : channel_(std::move(channel)),
      device_needs_cores_(device_needs_cores),
      fail_signals_(std::move(fail_signals)),
      thread_([this] { Tend(); }) {}

void RingTransport::Close(const absl::Status& cause) {
  std::call_once(closing_, [&] {
    Poll();
    End(cause);
    thread_.join();
  });
}

void RingTransport::Send(std::string_view record) {
  const bool had_kept = channel_.has_kept();
  const bool sent = channel_.Send(record);
  active_ = true;
  if (std::exchange(parked_, false) || (!sent && !had_kept)) Stir();
}

void RingTransport::Stir() {
  needed_.notify_one();
  if (sleeper_ && (ended() || channel_.has_kept())) channel_.Wake();
}

void RingTransport::FailSignals(const ipc::Step::Points& signals, const absl::Status& cause) {
  if (!signals.empty()) fail_signals_(signals, cause);
}

void RingTransport::Poll() {
  if (!channel_.has_record() && channel_.closure().ok()) return;
  Lock lock(mutex_);
  Drain(lock);
}

void RingTransport::Block(Lock& lock, const Outcome& outcome, Time deadline) {
  lock.unlock();
  Spin(outcome, deadline);
  if (outcome.done) return;
  lock.lock();
  while (!outcome.done && Clock::now() < deadline) {
    if (sleeper_ || ended()) {
      changed_.wait_until(lock, deadline);
    } else {
      Sleep(lock, deadline);
    }
  }
}

// Only at the start of a wait, so that a long one does not spin again and again.
void RingTransport::Spin(const Outcome& outcome, Time deadline) {
  const Time start = Clock::now();
  Poll();
  if (outcome.waited.exchange(true)) return;
  deadline = std::min(deadline, start + (device_needs_cores_ ? kSpinOnCpu : kSpinOnGpu));
  for (Time now = start; !outcome.done && now < deadline; now = Clock::now()) {
    if (device_needs_cores_ || now > start + kKeepCore) {
      sched_yield();
    } else {
      Pause();
    }
    Poll();
  }
}

void RingTransport::Sleep(Lock& lock, Time deadline) {
  sleeper_ = true;
  if (channel_.has_kept()) deadline = std::min(deadline, Clock::now() + kRetrySending);
  lock.unlock();
  if (channel_.closure().ok()) channel_.Sleep(Time::min(), deadline);
  lock.lock();
  sleeper_ = false;
  // Another thread may want the doorbell.
  changed_.notify_all();
  if (has_callbacks() || channel_.has_kept()) needed_.notify_one();
  Drain(lock);
}

void RingTransport::Drain(Lock& lock) {
  // Read first, so that no completion written before it is missed.
  absl::Status closure = channel_.closure();
  bool any = false;
  while (true) {
    const absl::StatusOr<bool> received = channel_.Receive(record_);
    if (received.ok() && !*received) break;
    ipc::CompletionHeader header = {};
    if (!received.ok() || record_.size() < sizeof(header)) {
      closure.Update(absl::DataLossError("the worker has corrupted its ring"));
      break;
    }
    std::memcpy(&header, record_.data(), sizeof(header));
    Complete(header.id, {static_cast<absl::StatusCode>(header.code),
                         absl::string_view(record_).substr(sizeof(header))});
    any = true;
  }
  channel_.Flush();
  // The sleeper may be waiting for one of these.
  if (any && sleeper_) channel_.Wake();
  if (any) Announce(lock);
  if (closure.ok()) return;
  lock.unlock();
  End(closure);
  lock.lock();
}

void RingTransport::Tend() {
  Lock lock(mutex_);
  while (!ended()) {
    if (!sleeper_ && (has_callbacks() || channel_.has_kept())) {
      Sleep(lock, kNever);
    } else if (has_unfinished() || std::exchange(active_, false)) {
      needed_.wait_for(lock, kTidyInterval);
      Drain(lock);
    } else {
      parked_ = true;
      needed_.wait(lock);
    }
  }
}

}  // namespace shunter::client::internal
