#include "clients/cpp/transport.h"

#include <cstring>
#include <map>

#include "clients/cpp/patience.h"

namespace shunter::client::internal {

void Transport::Submit(const std::shared_ptr<Outcome>& outcome, std::string& record) {
  Lock lock(mutex_);
  if (!end_.ok()) {
    lock.unlock();
    return Refuse(*outcome, end_);
  }
  const uint64_t id = outcome->id = ++last_id_;
  std::memcpy(&record[offsetof(ipc::StepHeader, id)], &id, sizeof(id));
  if (held_.empty() && in_flight_ < kMaxInFlight) {
    ++in_flight_;
    last_sent_ = id;
    Send(record);
  } else {
    held_.push_back({record, true});
  }
  unfinished_.emplace(id, outcome);
  if (outcome->cancelled) SendCancel(id);
}

void Transport::Refuse(Outcome& outcome, const absl::Status& cause) {
  FailSignals(outcome.signals, cause);
  Lock lock(mutex_);
  Settle(outcome, cause);
  Announce(lock);
}

void Transport::Cancel(Outcome& outcome) {
  const Lock lock(mutex_);
  if (outcome.done || !end_.ok() || std::exchange(outcome.cancelled, true)) return;
  if (outcome.id != 0) SendCancel(outcome.id);
}

void Transport::SendCancel(uint64_t id) {
  std::string record;
  ipc::Step{.header = {.kind = ipc::StepKind::kCancel, .id = id}}.WriteTo(record);
  if (id <= last_sent_) return Send(record);
  held_.push_back({record});
}

void Transport::Enqueue(std::string_view record) {
  const Lock lock(mutex_);
  if (!end_.ok()) return;
  if (held_.empty()) return Send(record);
  held_.push_back({std::string(record)});
}

void Transport::Then(Outcome& outcome, Callback callback) {
  Lock lock(mutex_);
  if (outcome.done) {
    lock.unlock();
    return callback();
  }
  outcome.callbacks.push_back(std::move(callback));
  if (++awaited_ == 1) Stir();
}

bool Transport::Done(const Outcome& outcome) {
  if (!outcome.done) Poll();
  return outcome.done;
}

absl::Status Transport::Wait(const Outcome& outcome, const Patience& patience) {
  RETURN_IF_ERROR(WaitPatiently(patience, "; the submission has not ended", [&](Time deadline) {
    if (!outcome.done) {
      Lock lock(mutex_);
      Block(lock, outcome, deadline);
    }
    return outcome.done.load();
  }));
  return outcome.status;
}

absl::Status Transport::WaitOrCancel(Outcome& outcome, const Patience& patience) {
  absl::Status status = Wait(outcome, patience);
  if (!outcome.done) Cancel(outcome);
  return status;
}

void Transport::Block(Lock& lock, const Outcome& outcome, Time deadline) {
  changed_.wait_until(lock, deadline, [&] { return outcome.done.load(); });
}

ipc::Step::Points Transport::PointsBehind(const Outcome& outcome) {
  const Lock lock(mutex_);
  std::map<uint64_t, const Outcome*> ahead;
  for (const auto& [id, other] : unfinished_) {
    if (other->queue == outcome.queue && id <= outcome.id && !other->waits.empty()) {
      ahead[id] = other.get();
    }
  }
  ipc::Step::Points points = outcome.signals;
  for (const auto& [id, other] : ahead) {
    points.insert(points.end(), other->waits.begin(), other->waits.end());
  }
  return points;
}

bool Transport::Idle() {
  Poll();
  const Lock lock(mutex_);
  return unfinished_.empty();
}

bool Transport::Full() {
  const Lock lock(mutex_);
  return in_flight_ == kMaxInFlight;
}

void Transport::Complete(uint64_t id, absl::Status status) {
  const auto entry = unfinished_.extract(id);
  if (entry.empty()) return;
  Settle(*entry.mapped(), std::move(status));
  --in_flight_;
  for (; !held_.empty() && (in_flight_ < kMaxInFlight || !held_.front().has_outcome);
       held_.pop_front()) {
    if (held_.front().has_outcome) {
      ++in_flight_;
      ++last_sent_;
    }
    Send(held_.front().record);
  }
}

void Transport::Settle(Outcome& outcome, absl::Status status) {
  outcome.status = std::move(status);
  awaited_ -= outcome.callbacks.size();
  for (Callback& callback : outcome.callbacks) due_.push_back(std::move(callback));
  outcome.callbacks.clear();
  outcome.done = true;
}

void Transport::Announce(Lock& lock) {
  changed_.notify_all();
  if (due_.empty()) return;
  std::vector<Callback> due = std::exchange(due_, {});
  lock.unlock();
  for (const Callback& callback : due) callback();
  due.clear();
  lock.lock();
}

void Transport::End(const absl::Status& cause) {
  Lock lock(mutex_);
  if (!end_.ok()) return;
  end_ = cause;
  ended_ = true;
  held_.clear();
  const auto unfinished = std::exchange(unfinished_, {});
  lock.unlock();
  ipc::Step::Points signals;
  for (const auto& [id, outcome] : unfinished) {
    signals.insert(signals.end(), outcome->signals.begin(), outcome->signals.end());
  }
  FailSignals(signals, cause);
  lock.lock();
  for (const auto& [id, outcome] : unfinished) Settle(*outcome, cause);
  Stir();
  Announce(lock);
}

}  // namespace shunter::client::internal
