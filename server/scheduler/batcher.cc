#include "server/scheduler/batcher.h"

#include <algorithm>

namespace shunter::scheduler {

void Batcher::Add(Rank rank, SubmissionId id, const Membership& membership, Time now) {
  Group& group = groups_[membership.policy.get()];
  group.waiting[rank] = {id, &membership, now};
  if (!membership.key.empty()) group.by_key[membership.key].insert(rank);
}

void Batcher::Remove(Rank rank, const Membership& membership) {
  Group& group = groups_.at(membership.policy.get());
  group.waiting.erase(rank);
  if (const auto mates = group.by_key.find(membership.key); mates != group.by_key.end()) {
    mates->second.erase(rank);
    if (mates->second.empty()) group.by_key.erase(mates);
  }
  DropIfUnused(*membership.policy);
}

std::vector<SubmissionId> Batcher::FindLeaders(Time now, bool device_idle) {
  std::vector<SubmissionId> leaders;
  next_deadline_ = kNever;
  for (const auto& [policy, group] : groups_) {
    if (group.running >= policy->instances) continue;
    // Only batches that are short of rows are passed over, so this is never a long walk.
    for (const auto& [rank, first] : group.waiting) {
      const std::string& key = first.membership->key;
      if (!key.empty() && *group.by_key.at(key).begin() != rank) continue;
      const Time due = first.since + policy->delay;
      if (!device_idle && now < due && !key.empty()) {
        const Batch batch = Gather(*policy, rank, policy->max_rows);
        if (!batch.full && batch.rows < policy->enough_rows) {
          next_deadline_ = std::min(next_deadline_, due);
          continue;
        }
      }
      leaders.push_back(first.id);
      break;
    }
  }
  return leaders;
}

Batcher::Batch Batcher::Gather(const Policy& policy, Rank leader, uint32_t max_rows) const {
  const Group& group = groups_.at(&policy);
  const Waiting& first = group.waiting.at(leader);
  Batch batch = {{first.id}, first.membership->rows};
  if (first.membership->key.empty()) return batch;
  const std::set<Rank>& mates = group.by_key.at(first.membership->key);
  for (auto rank = std::next(mates.begin()); rank != mates.end(); ++rank) {
    const Waiting& mate = group.waiting.at(*rank);
    batch.full = batch.rows + mate.membership->rows > max_rows;
    if (batch.full) break;
    batch.members.push_back(mate.id);
    batch.rows += mate.membership->rows;
  }
  return batch;
}

void Batcher::Started(const Policy& policy) { ++groups_.at(&policy).running; }

void Batcher::Ended(const Policy& policy) {
  --groups_.at(&policy).running;
  DropIfUnused(policy);
}

void Batcher::DropIfUnused(const Policy& policy) {
  const auto group = groups_.find(&policy);
  if (group->second.running == 0 && group->second.waiting.empty()) groups_.erase(group);
}

}  // namespace shunter::scheduler
