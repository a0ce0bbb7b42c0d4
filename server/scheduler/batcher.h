// Holds the ready submissions of modules that limit or batch their calls, and says which may go and
// with which others. Like the scheduler, it has no clock and no threads.
//
// A batch never waits on an idle device. It grows only while its module has all its instances
// running or, for at most the policy's delay, while the device is doing something else.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
  // With a key, from 1 to the policy's max_rows.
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

  // `membership` stays valid until Remove.
  void Add(Rank rank, SubmissionId id, const Membership& membership, Time now);
  void Remove(Rank rank, const Membership& membership);

  // For each module, the first call that may start a batch now.
  std::vector<SubmissionId> FindLeaders(Time now, bool device_idle);
  // When a batch that FindLeaders has held back will have waited long enough.
  Time next_deadline() const { return next_deadline_; }

  // A leader, and the calls after it that fit with it in `max_rows`.
  Batch Gather(const Policy& policy, Rank leader, uint32_t max_rows) const;

  // Once for each batch. Started comes before its members are removed.
  void Started(const Policy& policy);
  void Ended(const Policy& policy);

 private:
  struct Waiting {
    SubmissionId id = 0;
    const Membership* membership = nullptr;
    Time since;
  };

  // Exists only while it has calls waiting or running.
  struct Group {
    uint32_t running = 0;
    std::map<Rank, Waiting> waiting;
    absl::flat_hash_map<std::string, std::set<Rank>> by_key;
  };

  void DropIfUnused(const Policy& policy);

  std::map<const Policy*, Group> groups_;
  Time next_deadline_ = kNever;
};

}  // namespace shunter::scheduler
