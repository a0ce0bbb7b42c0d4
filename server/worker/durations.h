#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "server/module/entry_point.h"
#include "server/scheduler/estimate.h"

namespace shunter::worker {

// What the scheduler has learnt of each entry point at each shape. It outlasts their programs. For
// the scheduler thread only.
class Durations {
 public:
  // At least this many of the latest shapes are kept, and at most twice as many.
  static constexpr size_t kKept = 2048;

  // A run's time includes its sharing of the device, which higher priorities are spared.
  using ByPriority = std::map<int32_t, scheduler::Estimates>;

  std::shared_ptr<ByPriority> Find(uint64_t module, const module::EntryPoint& entry_point,
                                   const module::CallLayout& layout);

 private:
  // By a hash, since a collision costs only a poor estimate.
  using Table = absl::flat_hash_map<size_t, std::shared_ptr<ByPriority>>;

  Table newer_;
  Table older_;
};

}  // namespace shunter::worker
