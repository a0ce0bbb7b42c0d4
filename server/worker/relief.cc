#include "server/worker/relief.h"

namespace shunter::worker {

void Relief::Request(bool deep, std::function<void()> then) {
  waiting_.push_back(std::move(then));
  deep_ = deep_ || deep;
  if (!round_) StartRound();
}

void Relief::StartRound() {
  const auto conclude = [this, served = std::exchange(waiting_, {})](const absl::Status&) {
    round_ = nullptr;
    for (const std::function<void()>& then : served) then();
    if (!round_ && !waiting_.empty()) StartRound();
  };
  round_ = std::make_shared<Steps>(Steps::Hooks{.conclude = conclude});
  round_->Own(Round(std::exchange(deep_, false)));
  round_->Start();
}

// Copies fail only with the device, and whoever asked will hear of that.
Task Relief::Round(bool deep) {
  if (deep) {
    pool_.Freeze();
    (co_await round_->Await(Flush())).IgnoreError();
    std::vector<hal::Operation> moves;
    if (!pool_.pinned()) moves = pool_.Compact();
    if (!moves.empty()) (co_await round_->Await(hooks_.copy(std::move(moves)))).IgnoreError();
    pool_.Thaw();
  }
  pool_.DropIdle();
  hooks_.drop(deep);
  (co_await round_->Await(AwaitReleases())).IgnoreError();
  if (*trims_overdue_ == 0) (co_await round_->Await(Trim())).IgnoreError();
  co_return absl::OkStatus();
}

Outcome Relief::Flush() {
  flushed_ = [this, ended = hooks_.mark_issued()] { return ended() && !pool_.pinned(); };
  patience_ = background_.After(kLongestFlush, [this] { EndFlush(); });
  flush_ = std::make_shared<Eventual<void>>();
  return flush_;
}

void Relief::EndFlush() {
  flushed_ = nullptr;
  patience_ = nullptr;
  background_.Defer([flush = std::move(flush_)] { Settle(*flush, absl::OkStatus()); });
}

Outcome Relief::AwaitReleases() {
  const auto outcome = std::make_shared<Eventual<void>>();
  // Clients forget their programs at the end of this turn.
  background_.Defer([this, outcome] {
    background_.Run(
        Background::Kind::kMemory, [] { return absl::OkStatus(); },
        [outcome](const absl::Status& status) { Settle(*outcome, status); });
  });
  return outcome;
}

// It may wait for a long kernel, which must not hold up the thread that allocates.
Outcome Relief::Trim() {
  const auto trim = [&device = device_] {
    device.Trim();
    return absl::OkStatus();
  };
  return background_.RunWithin(Background::Kind::kFiles, kLongestTrim, trim, nullptr,
                               trims_overdue_);
}

}  // namespace shunter::worker
