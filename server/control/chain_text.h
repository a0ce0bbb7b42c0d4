// Puts a chain of waits into words, for one who may see only part of it. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/control/wait_graph.h"

namespace shunter::control {

struct Viewer {
  // For the log: it sees everything, by the front's names.
  bool sees_all = false;
  // From the front's name to its own handle.
  absl::flat_hash_map<uint64_t, uint64_t> timelines;
  // Of work on any other queue it learns only that there is some.
  absl::flat_hash_set<uint64_t> queues;
};

// A line for each link that the viewer may see, up to the limit on steps.
std::vector<std::string> DescribeChain(const Chain& chain, const Viewer& viewer);

}  // namespace shunter::control
