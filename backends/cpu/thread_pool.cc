#include "backends/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>

#include "base/clock.h"

namespace shunter::cpu {
namespace {

// Attentive work takes ranges that are about this long, unless one step is longer.
constexpr Duration kGlance = std::chrono::microseconds(25);

// The commands of a program follow each other more closely than a thread can sleep and wake.
template <typename Condition>
void SpinBriefly(Condition done) {
  const Time deadline = Clock::now() + std::chrono::microseconds(40);
  while (!done() && Clock::now() < deadline) std::this_thread::yield();
}

}  // namespace

struct ThreadPool::Loop {
  const uint64_t count;
  const Body body;
  const Courtesy& courtesy;
  std::atomic<uint64_t> next = 0;
  // Changed under the pool's mutex, as `status` is.
  std::atomic<size_t> helpers = 0;
  absl::Status status;
};

ThreadPool::ThreadPool(size_t cores, Placement placement)
    : width_(cores), placement_(std::move(placement)) {
  for (size_t number = 0; cores > 1 && number < cores; ++number) {
    Helper& helper = helpers_.emplace_back();
    helper.thread = std::thread([this, number, &helper] { Help(number, helper); });
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  for (Helper& helper : helpers_) {
    helper.woken.notify_one();
    helper.thread.join();
  }
}

absl::Status ThreadPool::ParallelFor(uint64_t count, Body body) {
  Courtesy none;
  return ParallelFor(count, body, none);
}

absl::Status ThreadPool::ParallelFor(uint64_t count, Body body, Courtesy& courtesy) {
  if (count == 0) return absl::OkStatus();
  if (count == 1 || (width_ == 1 && !courtesy.attentive())) return body(0, count);
  Loop loop = {count, body, courtesy};
  while (loop.next < count) {
    courtesy.GiveWay();
    Share(loop);
  }
  return loop.status;
}

void ThreadPool::Share(Loop& loop) {
  std::unique_lock lock(mutex_);
  loops_.push_back(&loop);
  ++posted_;
  // The helper on the caller's own core would only take turns with it.
  uint64_t wanted = std::min<uint64_t>(loop.count - loop.next, width_) - 1;
  std::vector<Helper*> sleepers;
  for (size_t number = 0; number < helpers_.size() && wanted > 0; ++number) {
    if (placement_.shares_core(number)) continue;
    Helper& helper = helpers_[number];
    if (helper.busy) continue;
    if (std::exchange(helper.asleep, false)) sleepers.push_back(&helper);
    --wanted;
  }
  lock.unlock();
  for (Helper* helper : sleepers) helper->woken.notify_one();

  Work(loop);
  SpinBriefly([&] { return loop.helpers == 0; });
  lock.lock();
  std::erase(loops_, &loop);
  helper_left_.wait(lock, [&] { return loop.helpers == 0; });
}

void ThreadPool::Work(Loop& loop) {
  uint64_t begin = loop.next;
  const bool attentive = loop.courtesy.attentive();
  uint64_t most = attentive ? 1 : loop.count;
  while (begin < loop.count && !loop.courtesy.due()) {
    // Ranges shrink towards the end, so that the threads finish together.
    const uint64_t end = begin + std::clamp<uint64_t>((loop.count - begin) / (4 * width_), 1, most);
    if (!loop.next.compare_exchange_weak(begin, end)) continue;
    const Time start = attentive ? Clock::now() : Time();
    if (const absl::Status status = loop.body(begin, end); !status.ok()) {
      loop.next = loop.count;
      const std::lock_guard lock(mutex_);
      loop.status.Update(status);
    }
    if (attentive && Clock::now() - start < kGlance) {
      most = 2 * (end - begin);
    } else if (attentive) {
      // The thread that brings urgent work may be waiting for this core.
      std::this_thread::yield();
    }
    begin = loop.next;
  }
}

void ThreadPool::Help(size_t number, Helper& self) {
  pthread_setname_np(pthread_self(), "cpu-helper");
  placement_.pin(number);
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto found = std::ranges::find_if(loops_, [&](const Loop* loop) {
      return loop->next < loop->count && loop->helpers + 1 < width_ && !loop->courtesy.due();
    });
    if (found == loops_.end()) {
      self.asleep = true;
      self.woken.wait(lock, [&] { return !self.asleep || stopping_; });
      continue;
    }
    Loop& loop = **found;
    ++loop.helpers;
    self.busy = true;
    lock.unlock();
    Work(loop);
    lock.lock();
    self.busy = false;
    if (--loop.helpers == 0) helper_left_.notify_all();
    if (loops_.size() > 1) continue;
    const uint64_t seen = posted_;
    lock.unlock();
    SpinBriefly([&] { return posted_ != seen; });
    lock.lock();
  }
}

}  // namespace shunter::cpu
