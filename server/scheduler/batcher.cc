#include "server/scheduler/batcher.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace shunter::scheduler {

void Batcher::Add(Rank rank, uint32_t tenant, SubmissionId id, const Membership& membership,
                  Time now) {
  Group& group = Touch(*membership.policy);
  group.waiting[rank] = {id, &membership, now, tenant};
  group.by_party[{std::get<0>(rank), tenant}].insert(rank);
  if (!membership.key.empty()) group.by_key[membership.key].insert(rank);
}

void Batcher::Remove(Rank rank, const Membership& membership) {
  Group& group = Touch(*membership.policy);
  const auto forget = [&](auto& sets, const auto& key) {
    const auto found = sets.find(key);
    if (found == sets.end()) return;
    found->second.erase(rank);
    if (found->second.empty()) sets.erase(found);
  };
  const Waiting waiting = group.waiting.extract(rank).mapped();
  forget(group.by_party, std::pair(std::get<0>(rank), waiting.tenant));
  forget(group.by_key, membership.key);
  std::erase(group.leaders, waiting.id);
  DropIfUnused(*membership.policy);
}

void Batcher::Review(Time now, Appoint appoint) {
  while (!due_.empty() && due_.begin()->first <= now) {
    Group& group = Touch(*due_.begin()->second);
    group.due = kNever;
    due_.erase(due_.begin());
  }
  for (const Policy* policy : changed_) {
    const auto found = groups_.find(policy);
    if (found == groups_.end() || !std::exchange(found->second.changed, false)) continue;
    Group& group = found->second;
    for (const SubmissionId id : group.leaders) appoint(id, Role::kNone);
    group.leaders.clear();
    due_.erase({std::exchange(group.due, kNever), policy});
    if (group.running >= policy->instances) continue;
    for (const auto& [party, ranks] : group.by_party) FindLeaders(*policy, ranks, now, appoint);
    if (group.due != kNever) due_.emplace(group.due, policy);
  }
  changed_.clear();
}

void Batcher::FindLeaders(const Policy& policy, const std::set<Rank>& ranks, Time now,
                          Appoint appoint) {
  Group& group = groups_.at(&policy);
  // Only batches that are short of rows are passed over, so this is never a long walk.
  absl::flat_hash_set<std::string_view> short_keys;
  for (const Rank& rank : ranks) {
    const Waiting& call = group.waiting.at(rank);
    const std::string& key = call.membership->key;
    if (short_keys.contains(key)) continue;
    const Time due = call.since + policy.delay;
    bool goes = key.empty() || now >= due;
    if (!goes) {
      const Batch batch = Gather(policy, rank, policy.max_rows);
      goes = batch.full || batch.rows >= policy.enough_rows;
    }
    if (goes || short_keys.empty()) {
      group.leaders.push_back(call.id);
      appoint(call.id, goes ? Role::kLeader : Role::kPatientLeader);
    }
    if (goes) return;
    short_keys.insert(key);
    group.due = std::min(group.due, due);
  }
}

Batcher::Batch Batcher::Gather(const Policy& policy, Rank leader, uint32_t max_rows) const {
  const Group& group = groups_.at(&policy);
  const Waiting& first = group.waiting.at(leader);
  Batch batch = {{first.id}, first.membership->rows};
  if (first.membership->key.empty()) return batch;
  for (const Rank& rank : group.by_key.at(first.membership->key)) {
    if (rank == leader) continue;
    const Waiting& mate = group.waiting.at(rank);
    batch.full = batch.rows + mate.membership->rows > max_rows;
    if (batch.full) break;
    batch.members.push_back(mate.id);
    batch.rows += mate.membership->rows;
  }
  return batch;
}

void Batcher::Started(const Policy& policy) { ++Touch(policy).running; }

void Batcher::Ended(const Policy& policy) {
  --Touch(policy).running;
  DropIfUnused(policy);
}

Batcher::Group& Batcher::Touch(const Policy& policy) {
  Group& group = groups_[&policy];
  if (!std::exchange(group.changed, true)) changed_.push_back(&policy);
  return group;
}

void Batcher::DropIfUnused(const Policy& policy) {
  const auto group = groups_.find(&policy);
  if (group->second.running > 0 || !group->second.waiting.empty()) return;
  due_.erase({group->second.due, &policy});
  groups_.erase(group);
}

}  // namespace shunter::scheduler
