// Holds the ready submissions of modules that limit or batch their calls, and says which may go and
// with which others. Like the scheduler, it has no clock and no threads.
//
// A batch never waits on an idle device. It grows only while its module has all its instances
// running or, for at most the policy's delay, while the device is doing something as urgent.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "base/clock.h"
#include "server/scheduler/submission.h"

namespace shunter::scheduler {

// Shared by the calls of one module.
struct Policy {
  // The most batches on the device at once; at least 1.
  uint32_t instances = 1;
  uint32_t max_rows = 1;
  // A batch of this many does not wait for more.
  uint32_t enough_rows = 1;
  Duration delay = {};
};

struct Membership {
  std::shared_ptr<const Policy> policy;
  // Calls with equal keys can run as one. Empty for a call that must run alone.
  std::string key;
  // With a key, from 1 to the policy's max_rows. Without one, it is only for metrics.
  uint32_t rows = 0;
  // Makes it WorkKind::kModel.
  bool takes_model_lane = false;
};

class Batcher {
 public:
  struct Batch {
    // The leader first.
    std::vector<SubmissionId> members;
    uint32_t rows = 0;
    // A call was left out for lack of room.
    bool full = false;
  };

  enum class Role {
    kNone,
    // It may start a batch.
    kLeader,
    // Likewise, but only on a device that is idle.
    kPatientLeader,
  };
  using Appoint = absl::FunctionRef<void(SubmissionId, Role)>;

  // `membership` stays valid until Remove, which also ends the call's role.
  void Add(Rank rank, uint32_t tenant, SubmissionId id, const Membership& membership, Time now);
  void Remove(Rank rank, const Membership& membership);

  // Tells of changes of role. A module has leaders for each priority and tenant, and is looked at
  // only if something has happened to it.
  void Review(Time now, Appoint appoint);
  // When a batch that Review has held back will have waited long enough.
  Time next_deadline() const { return due_.empty() ? kNever : due_.begin()->first; }

  // A leader, and the most urgent calls that fit with it in `max_rows`.
  Batch Gather(const Policy& policy, Rank leader, uint32_t max_rows) const;

  // Once for each batch. Started comes before its members are removed.
  void Started(const Policy& policy);
  void Ended(const Policy& policy);

 private:
  struct Waiting {
    SubmissionId id = 0;
    const Membership* membership = nullptr;
    Time since;
    uint32_t tenant = 0;
  };

  // Exists only while it has calls waiting or running.
  struct Group {
    uint32_t running = 0;
    std::map<Rank, Waiting> waiting;
    absl::flat_hash_map<std::string, std::set<Rank>> by_key;
    std::map<std::pair<int32_t, uint32_t>, std::set<Rank>> by_party;
    std::vector<SubmissionId> leaders;
    Time due = kNever;
    bool changed = false;
  };

  Group& Touch(const Policy& policy);
  void FindLeaders(const Policy& policy, const std::set<Rank>& ranks, Time now, Appoint appoint);
  void DropIfUnused(const Policy& policy);

  absl::node_hash_map<const Policy*, Group> groups_;
  // Some of these may have gone since.
  std::vector<const Policy*> changed_;
  std::set<std::pair<Time, const Policy*>> due_;
};

}  // namespace shunter::scheduler
