#include "backends/cpu/lane.h"

#include <pthread.h>

#include <iterator>

#include "backends/cpu/bulk.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/model.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

// The most that one Issue does on its caller's thread.
constexpr uint64_t kQuickBytes = 32 << 10;
constexpr int kQuickRuns = 2;

// An idle lane gives back more scratch than this.
constexpr uint64_t kScratchKept = 16 << 20;
constexpr std::chrono::seconds kIdleTime(5);

}  // namespace

Lane::Lane(uint32_t index, const Shared& shared)
    : index_(index), shared_(shared), thread_([this] { Serve(); }) {}

Lane::~Lane() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

hal::Ticket Lane::Issue(std::span<const hal::Operation> operations) {
  const Work work = {{index_, ++issued_}, operations};
  std::unique_lock lock(mutex_);
  if (!busy_ && queue_.empty() && IsQuick(operations)) {
    Complete(work, lock);
  } else {
    queue_.push_back(work);
    lock.unlock();
    changed_.notify_one();
  }
  return work.ticket;
}

void Lane::Poll(std::vector<hal::Completion>& completions) {
  if (!has_completions_) return;
  const std::lock_guard lock(mutex_);
  std::ranges::move(completions_, std::back_inserter(completions));
  completions_.clear();
  has_completions_ = false;
}

bool Lane::IsQuick(std::span<const hal::Operation> operations) const {
  uint64_t bytes = 0;
  int runs = 0;
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      const auto& executable = static_cast<const Executable&>(*run->executable);
      if (!executable.quick() || executable.scratch_size() > scratch_size()) return false;
      ++runs;
    } else if (const auto* transfer = std::get_if<hal::Transfer>(&operation)) {
      bytes += transfer->to.size;
    } else if (std::holds_alternative<hal::Infer>(operation)) {
      // Its past says nothing, since a caller's data can set a loop's count or a tensor's size.
      return false;
    } else {
      bytes += std::get<hal::Clear>(operation).to.size;
    }
  }
  return !shared_.options.plain_replay && bytes <= kQuickBytes && runs <= kQuickRuns;
}

void Lane::Serve() {
  pthread_setname_np(pthread_self(), "cpu-lane");
  shared_.node.BindThread();
  const auto called = [&] { return stopping_ || !queue_.empty(); };
  std::unique_lock lock(mutex_);
  while (true) {
    // Only this thread replaces the scratch, so it may look at it while Issue is using it.
    while (scratch_size() > kScratchKept && !changed_.wait_for(lock, kIdleTime, called)) {
      if (busy_) continue;
      std::unique_ptr<HostMemory> unwanted = std::move(scratch_);
      lock.unlock();
      unwanted.reset();
      lock.lock();
    }
    changed_.wait(lock, called);
    if (queue_.empty()) return;
    const Work work = queue_.front();
    queue_.pop_front();
    Complete(work, lock);
  }
}

void Lane::Complete(const Work& work, std::unique_lock<std::mutex>& lock) {
  busy_ = true;
  lock.unlock();
  absl::Status status = Execute(work.operations);
  lock.lock();
  busy_ = false;
  completions_.push_back({work.ticket, std::move(status)});
  has_completions_ = true;
  lock.unlock();
  shared_.options.wake();
  lock.lock();
}

absl::Status Lane::Execute(std::span<const hal::Operation> operations) {
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      RETURN_IF_ERROR(Execute(*run));
    } else if (const auto* transfer = std::get_if<hal::Transfer>(&operation)) {
      CopyBytes(shared_.pool, AddressOf(transfer->from), AddressOf(transfer->to),
                transfer->to.size);
    } else if (const auto* infer = std::get_if<hal::Infer>(&operation)) {
      static_cast<Model&>(*infer->model).session->Run(infer->calls, infer->outcomes);
    } else {
      const auto& clear = std::get<hal::Clear>(operation);
      FillBytes(shared_.pool, clear.byte, AddressOf(clear.to), clear.to.size);
    }
  }
  return absl::OkStatus();
}

absl::Status Lane::Execute(const hal::Run& run) {
  auto& executable = static_cast<Executable&>(*run.executable);
  if (executable.scratch_size() > scratch_size()) {
    scratch_.reset();
    auto larger = shared_.allocator.Allocate(executable.scratch_size());
    if (!larger.ok()) return WithContext(larger.status(), executable.plan().label + ": scratch");
    scratch_ = *std::move(larger);
  }
  return executable.Run(run.bindings, scratch_ == nullptr ? nullptr : scratch_->data());
}

}  // namespace shunter::cpu
