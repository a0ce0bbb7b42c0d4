#include "server/control/device.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "proto/ipc/load_board.h"
#include "proto/ipc/status_message.h"

namespace shunter::control {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// A worker that dies young is replaced after a pause, which doubles each time.
constexpr Duration kHealthyAge = seconds(10);
constexpr Duration kFirstPause = milliseconds(25);
constexpr Duration kLongestPause = seconds(5);
// From hanging up on a worker to killing it.
constexpr Duration kTimeToExit = seconds(10);

Link LinkTo(const WorkerProcess& process) {
  return {process.worker(), std::make_shared<Staging>(process.worker())};
}

}  // namespace

Device::Device(internal::Start start, std::unique_ptr<WorkerProcess> process,
               const internal::Hello& hello, Board board, std::function<void()> changed)
    : start_(std::move(start)),
      board_(board),
      changed_(std::move(changed)),
      software_(hello.software()),
      description_(hello.device()),
      runs_onnx_(hello.runs_onnx()),
      process_(std::move(process)),
      link_(LinkTo(*process_)) {
  description_.set_name(process_->worker()->device());
  thread_ = std::thread([this] { Supervise(); });
}

v1::Device Device::Describe() const {
  v1::Device described = description_;
  const std::lock_guard lock(mutex_);
  described.set_ready(link_.ok());
  if (link_.ok()) described.set_worker_pid(process_->pid());
  return described;
}

uint64_t Device::restarts() const {
  const std::lock_guard lock(mutex_);
  return restarts_;
}

absl::StatusOr<Link> Device::link() const {
  const std::lock_guard lock(mutex_);
  return link_;
}

void Device::Stop() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  state_changed_.notify_all();
  if (process_) process_->HangUp();
  if (!state_changed_.wait_for(lock, kTimeToExit, [this] { return !process_; })) process_->Kill();
  lock.unlock();
  thread_.join();
}

void Device::Supervise() {
  std::unique_lock lock(mutex_);
  Duration pause = {};
  while (true) {
    const Time started = Clock::now();
    Serve(lock);
    if (Clock::now() - started > kHealthyAge) pause = {};
    do {
      if (state_changed_.wait_for(lock, pause, [this] { return stopping_; })) return;
      pause = std::clamp(pause * 2, kFirstPause, kLongestPause);
    } while (!Replace(lock));
  }
}

void Device::Serve(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<Worker> worker = process_->worker();
  lock.unlock();
  std::thread reader([&worker] { worker->Read(); });
  const std::string ending = process_->AwaitExit();

  lock.lock();
  const bool expected = stopping_;
  const std::string cause =
      expected ? "the daemon is shutting down" : absl::StrCat(name(), "'s worker ", ending);
  link_ = absl::UnavailableError(expected ? cause : cause + " and is being replaced");
  board_.load = ipc::LoadSlot::kDown;
  process_.reset();
  state_changed_.notify_all();
  lock.unlock();

  const std::string command = expected ? "" : worker->DescribeLastCommand();
  if (!expected) log::Error(cause + command);
  changed_();
  worker->Close(absl::UnavailableError(cause + command));
  reader.join();
  lock.lock();
}

bool Device::Replace(std::unique_lock<std::mutex>& lock) {
  absl::StatusOr<std::unique_ptr<WorkerProcess>> spawned = WorkerProcess::Spawn(start_, board_.fd);
  absl::Status status = spawned.status();
  if (status.ok()) {
    process_ = *std::move(spawned);
    lock.unlock();
    const absl::StatusOr<internal::Hello> hello = process_->AwaitHello();
    status = hello.ok() ? ipc::FromMessage(hello->failure()) : hello.status();
    lock.lock();
  }
  if (!status.ok()) {
    log::Error(absl::StrCat("cannot replace ", name(), "'s worker: ", status.message()));
    process_.reset();
    state_changed_.notify_all();
    return false;
  }
  link_ = LinkTo(*process_);
  board_.load = 0;
  ++restarts_;
  lock.unlock();
  log::Info(name() + " has a new worker");
  changed_();
  lock.lock();
  return true;
}

}  // namespace shunter::control
