#include "server/control/device.h"

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "proto/ipc/load_board.h"
#include "proto/ipc/status_message.h"
#include "server/control/backoff.h"
#include "server/control/limits.h"

namespace shunter::control {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// A spare's start would slow a new worker's, since both take the driver's locks.
constexpr Duration kSpareDelay = seconds(1);
// From hanging up on a worker to killing it.
constexpr Duration kTimeToExit = seconds(10);

}  // namespace

Device::Device(internal::Start start, std::unique_ptr<WorkerProcess> process,
               const internal::Hello& hello, Board board, Recovery recovery,
               std::function<void()> changed)
    : start_(std::move(start)),
      board_(board),
      recovery_(std::move(recovery)),
      changed_(std::move(changed)),
      software_(hello.software()),
      description_(hello.device()),
      runs_onnx_(hello.runs_onnx()),
      process_(std::move(process)),
      link_(LinkToProcess()) {
  description_.set_name(process_->worker()->device());
  const std::lock_guard lock(mutex_);
  PlanSpare();
  thread_ = std::thread([this] { Supervise(); });
}

Link Device::LinkToProcess() {
  return {process_->worker(), std::make_shared<Staging>(process_->worker()), this};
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

Duration Device::ReadBusyTime() const {
  if (board_.tally == nullptr) return {};
  const std::lock_guard lock(mutex_);
  // The worker dates the end of its work a little before it writes that down.
  return busy_time_ = std::max(busy_time_, board_.tally->device().busy.Read(Clock::now()));
}

absl::StatusOr<Link> Device::link() const {
  const std::lock_guard lock(mutex_);
  return link_;
}

void Device::WhenReady(Time deadline, Ready ready) const {
  std::unique_lock lock(mutex_);
  if (link_.ok() || stopping_ || waiters_.size() >= kMaxCallsAwaitingWorker) {
    const absl::StatusOr<Link> link = link_;
    lock.unlock();
    return ready(link);
  }
  waiters_.push_back({std::min(deadline, Clock::now() + kLongestWaitForWorker), std::move(ready)});
  alarm_.Set(waiters_.back().deadline);
}

absl::StatusOr<Link> Device::AwaitLink() const {
  const auto promise = std::make_shared<std::promise<absl::StatusOr<Link>>>();
  WhenReady(kNever, [promise](const absl::StatusOr<Link>& link) { promise->set_value(link); });
  return promise->get_future().get();
}

void Device::Stop() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(mutex_);
  stopping_ = true;
  state_changed_.notify_all();
  if (process_) process_->HangUp();
  if (spare_) spare_->HangUp();
  if (!state_changed_.wait_for(lock, kTimeToExit, [this] { return !process_; })) process_->Kill();
  lock.unlock();
  thread_.join();
  lock.lock();
  spare_.reset();
  const std::deque<Waiter> waiters = std::exchange(waiters_, {});
  lock.unlock();
  for (const Waiter& waiter : waiters)
    waiter.ready(absl::UnavailableError("the daemon is shutting down"));
}

void Device::Supervise() {
  std::unique_lock lock(mutex_);
  Backoff backoff;
  while (true) {
    const Time started = Clock::now();
    Serve(lock);
    Duration lived = Clock::now() - started;
    do {
      const Duration pause = backoff.PauseAfter(std::exchange(lived, {}));
      if (state_changed_.wait_for(lock, pause, [this] { return stopping_; })) return;
    } while (!Replace(lock));
  }
}

void Device::Withdraw(const std::string& cause) {
  if (link_.ok()) died_ = Clock::now();
  doomed_ = true;
  link_ = absl::UnavailableError(
      stopping_ ? "the daemon is shutting down"
                : absl::StrCat(name(), "'s worker ", cause, " and is being replaced"));
  board_.load = ipc::LoadSlot::kDown;
}

std::string Device::DescribeHang() const {
  return absl::StrCat("was killed, since work had been on the device for over ",
                      std::chrono::duration<double>(recovery_.watchdog).count(),
                      " s (see --watchdog)");
}

void Device::Serve(std::unique_lock<std::mutex>& lock) {
  const bool replaces = !link_.ok();
  const Link link = replaces ? LinkToProcess() : *link_;
  Worker& worker = *link.worker;
  doomed_ = false;
  if (recovery_.watchdog != Duration::zero()) alarm_.Set(Clock::now() + recovery_.watchdog);
  lock.unlock();
  // A driver may take long over the exit, and the device is of no use meanwhile.
  const Done lost = [this](const absl::Status& cause) {
    log::Error(absl::StrCat(name(), ": ", Printable(std::string(cause.message()))));
    {
      const std::lock_guard withdrawing(mutex_);
      Withdraw("has lost its device");
    }
    changed_();
  };
  std::thread reader([&] { worker.Read(lost); });
  if (replaces) survivors_.Restore(link, [this, link] { Publish(link); });
  WorkerProcess::Ending ending = process_->AwaitExit();
  if (board_.tally != nullptr) board_.tally->Settle(Clock::now());
  const Flights& flights = process_->flights();
  Fault fault = {.flights = flights.List(), .whole = flights.whole()};
  const absl::flat_hash_set<uint64_t> written = flights.ListWritten();
  const bool has_lost_device = worker.HasLostDevice();

  lock.lock();
  const bool expected = stopping_;
  fault.overdue = std::exchange(overdue_, std::nullopt);
  if (has_lost_device) ending = {"lost its device"};
  if (fault.overdue) ending = {DescribeHang()};
  const std::string cause =
      expected ? "the daemon is shutting down" : absl::StrCat(name(), "'s worker ", ending.text);
  Withdraw(ending.text);
  process_.reset();
  exited_ = Clock::now();
  state_changed_.notify_all();
  lock.unlock();

  Verdict verdict;
  const absl::Status death =
      absl::UnavailableError(cause + (expected ? "" : worker.DescribeLastCommand()));
  // All this is settled before any client hears of the death.
  if (!expected) {
    log::Error(std::string(death.message()));
    survivors_.Suspect(fault.whole ? &written : nullptr, absl::UnavailableError(cause));
    // Vulkan leaves a lost device's memory undefined, and some drivers end a hang with a reset.
    if (!software_ && (has_lost_device || fault.overdue)) {
      survivors_.SuspectVulkanMemory(absl::UnavailableError(cause));
    }
    verdict =
        Investigate(worker, ending.from_outside ? std::nullopt : std::optional(std::move(fault)));
  }
  changed_();
  worker.Close(death, verdict.culprit.value_or(Flight()));
  reader.join();
  lock.lock();
}

bool Device::Replace(std::unique_lock<std::mutex>& lock) {
  absl::StatusOr<std::unique_ptr<WorkerProcess>> spawned =
      spare_ ? std::move(spare_) : WorkerProcess::Spawn(start_, board_.fd, board_.tally_fd);
  spare_due_ = kNever;
  absl::Status status = spawned.ok() ? (*spawned)->Open(probation_) : spawned.status();
  if (status.ok()) {
    process_ = *std::move(spawned);
    lock.unlock();
    const absl::StatusOr<internal::Hello> hello = process_->AwaitHello();
    status = hello.ok() ? ipc::FromMessage(hello->failure()) : hello.status();
    lock.lock();
    opened_ = Clock::now();
  }
  if (!status.ok()) {
    log::Error(absl::StrCat("cannot replace ", name(), "'s worker: ", status.message()));
    process_.reset();
    state_changed_.notify_all();
    return false;
  }
  return true;
}

void Device::Publish(const Link& link) {
  std::unique_lock lock(mutex_);
  if (!process_ || process_->worker() != link.worker || doomed_) return;
  link_ = link;
  PlanSpare();
  board_.load = 0;
  ++restarts_;
  const Time now = Clock::now();
  const std::string times = absl::StrCat((now - died_) / milliseconds(1), " ms (exit ",
                                         (exited_ - died_) / milliseconds(1), ", start ",
                                         (opened_ - exited_) / milliseconds(1), ", buffers ",
                                         (now - opened_) / milliseconds(1), ")");
  const std::deque<Waiter> waiters = std::exchange(waiters_, {});
  const auto modules = std::make_shared<Modules>(std::exchange(resident_, {}));
  lock.unlock();
  log::Info(absl::StrCat(name(), " has a new worker, after ", times));
  changed_();
  for (const Waiter& waiter : waiters) waiter.ready(link);
  Reload(link.worker, modules);
}

void Device::PlanSpare() {
  if (!is_gpu()) return;
  spare_due_ = Clock::now() + kSpareDelay;
  alarm_.Set(spare_due_);
}

void Device::Look() {
  std::unique_lock lock(mutex_);
  const Time now = Clock::now();
  if (spare_due_ > now) {
    alarm_.Set(spare_due_);
  } else if (!stopping_) {
    spare_due_ = kNever;
    // Without one, the next worker merely starts later.
    spare_ = WorkerProcess::Spawn(start_, board_.fd, board_.tally_fd).value_or(nullptr);
  }
  bool hung = false;
  if (process_ && !overdue_ && recovery_.watchdog != Duration::zero()) {
    const WatchdogFinding finding =
        FindOverdue(process_->flights().List(), recovery_.watchdog, now, target() == "cpu");
    overdue_ = finding.overdue;
    hung = overdue_.has_value();
    if (hung) {
      Withdraw(DescribeHang());
      process_->Kill();
    } else {
      alarm_.Set(finding.next);
    }
  }
  std::vector<Ready> expired;
  for (Waiter& waiter : std::exchange(waiters_, {})) {
    if (waiter.deadline <= now) {
      expired.push_back(std::move(waiter.ready));
    } else {
      alarm_.Set(waiter.deadline);
      waiters_.push_back(std::move(waiter));
    }
  }
  const absl::Status down = link_.status();
  lock.unlock();
  if (hung) changed_();
  for (const Ready& ready : expired) ready(down);
}

}  // namespace shunter::control
