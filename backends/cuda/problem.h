// A library call, as the ways in which it could be run.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/operands.h"
#include "backends/cuda/operator.h"

namespace shunter::cuda {

struct Candidate {
  // The same in every process that has the same card and libraries.
  std::string name;
  // Its operands are in Slot order, with zero for those that are absent.
  std::shared_ptr<const Operator> action;
};

using Candidates = absl::StatusOr<std::vector<Candidate>>;

// Candidates that come from one source.
struct Family {
  std::string name;
  // A tier is tried only if nothing in the lower ones works.
  int tier = 0;
  // Slow, and called on any thread. Unless `wanted` is empty, no other candidate need be built.
  std::function<Candidates(const std::string& wanted)> build;
};

struct Problem {
  // One line. Problems with the same key have the same best candidate on the same card.
  std::string key;
  Operands operands;
  std::vector<Family> families;
};

}  // namespace shunter::cuda
