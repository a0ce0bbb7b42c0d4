#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/choice_cache.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/problem.h"

namespace shunter::cuda {

// Finds the fastest candidate for each problem once, and remembers it. Thread-safe: callers take
// turns, so that they do not spoil each other's timings.
class Tuner {
 public:
  struct Solution {
    std::shared_ptr<const Operator> action;
    double microseconds = 0;
  };

  Tuner(Context& context, Allocator& allocator, const std::filesystem::path& cache_directory);

  // One result for each problem. Each solution has already run once, so that its kernels are
  // loaded and known to launch: a launch that fails later costs the whole device.
  std::vector<absl::StatusOr<Solution>> Solve(std::span<const Problem> problems);

  uint64_t timed_problems() const { return timed_problems_; }

 private:
  struct Search;

  void Build(std::span<Search* const> searches, int tier);
  void Judge(std::span<Search* const> searches);
  void Accept(Search& search, const Candidate& candidate, double microseconds);

  Context& context_;
  Allocator& allocator_;
  std::atomic<uint64_t> timed_problems_ = 0;

  std::mutex mutex_;
  ChoiceCache choices_;
  // Executables that have a problem in common share its operator.
  std::map<std::string, std::weak_ptr<const Operator>> live_;
};

}  // namespace shunter::cuda
