#include "backends/cpu/lane.h"

#include <pthread.h>

#include <algorithm>
#include <iterator>

#include "backends/cpu/allocator.h"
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

uint64_t MostScratchOf(std::span<const hal::Operation> operations) {
  uint64_t most = 0;
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      most = std::max(most, static_cast<const Executable&>(*run->executable).scratch_size());
    }
  }
  return most;
}

}  // namespace

Lane::Lane(uint32_t index, Kind kind, const Shared& shared)
    : index_(index), kind_(kind), shared_(shared), thread_([this] { Serve(); }) {}

Lane::~Lane() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

hal::Ticket Lane::Issue(std::span<const hal::Operation> operations, bool timed, bool yields) {
  const Work work = {{index_, ++issued_}, operations, MostScratchOf(operations), timed, yields};
  std::unique_lock lock(mutex_);
  const bool now = !busy_ && queue_.empty() && IsQuick(operations);
  if (std::optional<Room> room = now ? FindRoom(work.scratch_size) : std::nullopt) {
    Complete(work, std::move(room), lock);
  } else {
    if (kind_ == Kind::kUrgent) shared_.way.Claim();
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
  for (; claims_ > 0; --claims_) shared_.way.Release();
  has_completions_ = false;
}

std::optional<Lane::Room> Lane::FindRoom(uint64_t size) const {
  if (size == 0) return Room();
  if (hal::Scratch::Block own = shared_.scratch.Own(index_, size)) return Room{{}, std::move(own)};
  std::unique_lock turn(shared_.scratch_turn, std::try_to_lock);
  if (!turn) return std::nullopt;
  return Room{std::move(turn), shared_.scratch.shared()};
}

Lane::Room Lane::AwaitRoom(uint64_t size) const {
  if (std::optional<Room> room = FindRoom(size)) return *std::move(room);
  shared_.scratch.Provide(index_, size);
  if (std::optional<Room> room = FindRoom(size)) return *std::move(room);
  // The lane that has the turn must not be held meanwhile.
  if (kind_ == Kind::kUrgent) shared_.way.Release();
  std::unique_lock turn(shared_.scratch_turn);
  if (kind_ == Kind::kUrgent) shared_.way.Claim();
  return {std::move(turn), shared_.scratch.shared()};
}

bool Lane::IsQuick(std::span<const hal::Operation> operations) const {
  uint64_t bytes = 0;
  int runs = 0;
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      if (!static_cast<const Executable&>(*run->executable).quick()) return false;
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
    if (shared_.scratch.Own(index_, kScratchKept + 1) != nullptr &&
        !changed_.wait_for(lock, kIdleTime, called)) {
      lock.unlock();
      shared_.scratch.Withdraw(index_);
      lock.lock();
    }
    changed_.wait(lock, called);
    if (queue_.empty()) return;
    const Work work = queue_.front();
    queue_.pop_front();
    Complete(work, std::nullopt, lock);
  }
}

void Lane::Complete(const Work& work, std::optional<Room> room,
                    std::unique_lock<std::mutex>& lock) {
  busy_ = true;
  lock.unlock();
  const bool queued = !room;
  if (queued) room = AwaitRoom(work.scratch_size);
  const Time start = work.timed ? Clock::now() : Time();
  const Courtesy courtesy =
      queued && kind_ == Kind::kOrdinary ? Courtesy(shared_.way, work.yields) : Courtesy();
  hal::Completion completion = {work.ticket, Execute(work.operations, *room, courtesy)};
  if (work.timed) completion.times = {start, Clock::now()};
  room.reset();
  lock.lock();
  busy_ = false;
  if (queued && kind_ == Kind::kUrgent) ++claims_;
  completions_.push_back(std::move(completion));
  has_completions_ = true;
  lock.unlock();
  shared_.options.wake();
  lock.lock();
}

absl::Status Lane::Execute(std::span<const hal::Operation> operations, const Room& room,
                           Courtesy courtesy) {
  std::byte* scratch = room.block ? static_cast<const HostMemory&>(*room.block).data() : nullptr;
  for (const hal::Operation& operation : operations) {
    if (const auto* run = std::get_if<hal::Run>(&operation)) {
      RETURN_IF_ERROR(
          static_cast<Executable&>(*run->executable).Run(run->bindings, scratch, courtesy));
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

}  // namespace shunter::cpu
