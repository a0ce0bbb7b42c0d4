// The tuner may choose any candidate, depending on the card and its load, so all are checked.
#pragma once

#include <set>
#include <string>

#include "tests/gpu/backend/reference.h"

namespace shunter::cuda {

struct Trial {
  // A library call. Its views are filled in from `operands`.
  hal::Command command;
  HostOperands operands;
  // The right operand is a weight.
  bool constant = true;
  // The addend is the output itself.
  bool in_place = false;
};

// Fails the test for each candidate that is wrong. Gives the families that had one that was right.
// With `multiprocessors` above zero, candidates are made for a card that has only so many.
// $SHUNTER_TEST_NO_LIBRARIES leaves out those of cuBLASLt and cuDNN.
std::set<std::string> CheckCandidates(Trial trial, int multiprocessors = 0);

// Whether the backend's own products run on this card.
bool IsHopper();

}  // namespace shunter::cuda
