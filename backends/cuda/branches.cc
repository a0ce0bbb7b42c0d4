#include "backends/cuda/branches.h"

#include <algorithm>
#include <array>
#include <functional>

namespace shunter::cuda {
namespace {

// A longer task fills the card, so only this much of it can hide behind another.
constexpr double kHiddenMicroseconds = 8;
// Waiting for another branch.
constexpr double kJoinMicroseconds = 1;
// A graph that is a straight line launches faster than one that forks.
constexpr double kForkMicroseconds = 4;

// For each branch, one more than the last of its tasks that is known to have finished.
using Progress = std::array<uint32_t, kMostBranches>;

void Merge(Progress& progress, const Progress& other) {
  std::ranges::transform(progress, other, progress.begin(), std::ranges::max);
}

// Prefers to continue a branch that the task waits for anyway; otherwise takes the idlest.
uint32_t ChooseBranch(const Progress& known, const Progress& ends, uint32_t branches) {
  uint32_t best = 0;
  const auto merit = [&](uint32_t branch) {
    const int64_t end = ends[branch];
    return known[branch] == end ? end : -end;
  };
  for (uint32_t branch = 1; branch < branches; ++branch) {
    if (merit(branch) > merit(best)) best = branch;
  }
  return best;
}

std::vector<Placement> Place(std::span<const Task> tasks, uint32_t branches) {
  std::vector<Placement> placements(tasks.size());
  std::vector<Progress> progress(tasks.size());
  Progress ends = {};
  for (uint32_t index = 0; index < tasks.size(); ++index) {
    std::vector<uint32_t> waits = tasks[index].after;
    Progress known = {};
    for (uint32_t earlier : waits) Merge(known, progress[earlier]);
    Placement& placement = placements[index];
    placement.branch = ChooseBranch(known, ends, branches);
    if (ends[placement.branch] > 0) waits.push_back(ends[placement.branch] - 1);

    std::ranges::sort(waits, std::greater());
    for (uint32_t earlier : waits) {
      if (progress[index][placements[earlier].branch] > earlier) continue;
      placement.after.push_back(earlier);
      Merge(progress[index], progress[earlier]);
    }
    ends[placement.branch] = progress[index][placement.branch] = index + 1;
  }
  return placements;
}

double Makespan(std::span<const Task> tasks, const std::vector<Placement>& placements) {
  std::vector<double> ends(tasks.size());
  double last = 0;
  for (size_t index = 0; index < tasks.size(); ++index) {
    for (uint32_t earlier : placements[index].after) {
      const bool joins = placements[earlier].branch != placements[index].branch;
      ends[index] = std::max(ends[index], ends[earlier] + (joins ? kJoinMicroseconds : 0));
    }
    ends[index] += std::min(tasks[index].microseconds, kHiddenMicroseconds);
    last = std::max(last, ends[index]);
  }
  return last;
}

}  // namespace

std::vector<Placement> PlaceOnBranches(std::span<const Task> tasks, uint32_t most_branches) {
  std::vector<Placement> line = Place(tasks, 1);
  std::vector<Placement> forked = Place(tasks, std::min(most_branches, kMostBranches));
  return Makespan(tasks, forked) + kForkMicroseconds < Makespan(tasks, line) ? forked : line;
}

}  // namespace shunter::cuda
