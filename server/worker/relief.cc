#include "server/worker/relief.h"

#include <algorithm>

namespace shunter::worker {
namespace {

// For what Residency::changes does not show, such as the end of a module's stay.
constexpr Duration kBetweenLooks = std::chrono::milliseconds(5);
// A flow holds programs, which hold modules, and each is destroyed in a task of its own.
constexpr int kDepthOfReleases = 3;

}  // namespace

void Relief::Plead(Background::Plea plea) {
  if (plea.bytes > capacity_) return plea.give_up();
  line_.push_back({std::move(plea), ++last_number_, background_.now()});
  if (server_) return;
  const auto conclude = [this](const absl::Status&) { server_ = nullptr; };
  server_ = std::make_shared<Steps>(Steps::Hooks{.conclude = conclude});
  server_->Own(ServeLine());
  server_->Start();
}

Task Relief::ServeLine() {
  // Only the first has just been tried.
  for (bool first = true; !line_.empty(); first = false) {
    Waiting waiting = std::move(line_.front());
    line_.pop_front();
    const Task turn = first ? Insist(waiting) : Serve(waiting);
    const absl::Status served = co_await turn;
    if (served.ok()) moved_ = background_.now();
    residency_.Reopen();
  }
  co_return absl::OkStatus();
}

Task Relief::Serve(Waiting& waiting) {
  const absl::Status tried = co_await Attempt(waiting);
  if (tried.ok()) co_return tried;
  co_return co_await Insist(waiting);
}

Task Relief::Insist(Waiting& waiting) {
  const Background::Plea& plea = waiting.plea;
  for (bool first = true; plea.bytes <= capacity_; first = false) {
    const Time now = background_.now();
    const bool swept = waiting.number <= swept_;
    const bool may_wait = now < std::max(waiting.arrived, moved_) + kLongestWait;
    const bool evicts = CouldFit(plea) && (swept || !CompactionSuffices(plea));
    if (first && !swept) {
      (co_await Round(false)).IgnoreError();
    } else if (const uint64_t evicted = evicts ? residency_.EvictIdle() : 0) {
      swept_ = 0;
      const Outcome left =
          WaitUntil([this, evicted] { return !residency_.Leaving(evicted); }, kLongestFlush);
      (co_await server_->Await(left)).IgnoreError();
    } else if ((swept || now < next_deep_round_) && may_wait && evicts &&
               residency_.MakeWay(plea)) {
      (co_await AwaitBusyModules(waiting)).IgnoreError();
      if (device_.bytes_in_use() >= waiting.bytes_in_use) continue;
    } else if (!swept) {
      (co_await Round(true)).IgnoreError();
    } else {
      break;
    }
    const absl::Status tried = co_await Attempt(waiting);
    if (tried.ok()) co_return tried;
  }
  plea.give_up();
  co_return absl::ResourceExhaustedError("");
}

Task Relief::Attempt(Waiting& waiting) {
  waiting.bytes_in_use = device_.bytes_in_use();
  const Outcome attempt = waiting.plea.attempt();
  const absl::Status status = (co_await server_->Await(attempt)).status();
  if (status.ok()) swept_ = 0;
  waiting.plea.bytes = std::max(waiting.plea.bytes, Background::NeedOf(status));
  co_return status;
}

bool Relief::CouldFit(const Background::Plea& plea) const {
  return plea.bytes > 0 &&
         plea.bytes + hooks_.held() + residency_.BytesOf(plea.module) <= capacity_;
}

bool Relief::CompactionSuffices(const Background::Plea& plea) const {
  const uint64_t spare = pool_.spare();
  return spare > 0 && device_.bytes_in_use() + plea.bytes <= capacity_ + spare;
}

Task Relief::AwaitBusyModules(const Waiting& waiting) {
  const uint64_t changes = residency_.changes();
  const uint64_t last = last_number_;
  for (size_t place = 0;
       waiting.plea.loads && place < line_.size() && line_[place].number <= last;) {
    if (line_[place].plea.loads) {
      ++place;
      continue;
    }
    Waiting other = std::move(line_[place]);
    line_.erase(line_.begin() + place);
    (co_await Serve(other)).IgnoreError();
  }
  co_return (co_await server_->Await(AwaitChange(changes, last))).status();
}

Outcome Relief::AwaitChange(uint64_t changes, uint64_t last_number) {
  return WaitUntil(
      [=, this] { return residency_.changes() != changes || last_number_ != last_number; },
      kBetweenLooks);
}

// Copies fail only with the device, and whoever asked will hear of that.
Task Relief::Round(bool deep) {
  if (deep) {
    swept_ = last_number_;
    pool_.Freeze();
    const Outcome flushed = WaitUntil(
        [this, ended = hooks_.mark_issued()] { return ended() && !pool_.pinned(); }, kLongestFlush);
    (co_await server_->Await(flushed)).IgnoreError();
    std::vector<hal::Operation> moves;
    if (!pool_.pinned()) moves = pool_.Compact();
    if (!moves.empty()) (co_await server_->Await(hooks_.copy(std::move(moves)))).IgnoreError();
    pool_.Thaw();
    next_deep_round_ = background_.now() + kBetweenDeepRounds;
  }
  pool_.DropIdle();
  hooks_.drop(deep);
  for (int depth = 0; depth < kDepthOfReleases; ++depth) {
    (co_await server_->Await(AwaitReleases())).IgnoreError();
  }
  if (*trims_overdue_ == 0) (co_await server_->Await(Trim())).IgnoreError();
  co_return absl::OkStatus();
}

Outcome Relief::WaitUntil(std::function<bool()> over, Duration longest) {
  over_ = std::move(over);
  patience_ = background_.After(longest, [this] { EndWait(); });
  wait_ = std::make_shared<Eventual<void>>();
  return wait_;
}

void Relief::EndWait() {
  over_ = nullptr;
  patience_ = nullptr;
  background_.Defer([wait = std::move(wait_)] { Settle(*wait, absl::OkStatus()); });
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
