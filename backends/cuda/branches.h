// Lays a plan's commands out on a few parallel branches of a graph.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shunter::cuda {

inline constexpr uint32_t kMostBranches = 4;

struct Task {
  // Earlier tasks that must finish first.
  std::vector<uint32_t> after;
  // An estimate.
  double microseconds = 0;
};

struct Placement {
  // Tasks on one branch never overlap, so they can share a workspace.
  uint32_t branch = 0;
  // The tasks to wait for, none of which implies another.
  std::vector<uint32_t> after;
};

// One placement per task. Everything goes on branch 0 unless forking is expected to save time.
std::vector<Placement> PlaceOnBranches(std::span<const Task> tasks, uint32_t most_branches);

}  // namespace shunter::cuda
