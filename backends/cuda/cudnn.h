#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "backends/cuda/problem.h"

struct cudnnContext;

namespace shunter::cuda {

class OperationGraph;

// The version of cuDNN, which this opens, or 0 if it is missing.
size_t CudnnVersion();

// Turns graphs of cuDNN operations into candidates. Thread-safe.
class Cudnn {
 public:
  // Which engines to take, in the order of cuDNN's heuristics.
  struct Search {
    size_t most_precompiled = 0;
    // These take up to a second each to build.
    size_t most_compiled = 0;
  };

  Cudnn() = default;
  Cudnn(const Cudnn&) = delete;
  ~Cudnn();

  Candidates Build(const Operands& operands, const std::function<void(OperationGraph&)>& describe,
                   const Search& search, const std::string& wanted);

 private:
  // A handle serves one thread at a time.
  absl::StatusOr<cudnnContext*> TakeHandle();
  void ReturnHandle(cudnnContext* handle);

  std::mutex mutex_;
  std::array<cudnnContext*, kPurposes> launch_handles_ = {};
  std::vector<cudnnContext*> spare_handles_;
};

}  // namespace shunter::cuda
