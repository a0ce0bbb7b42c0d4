#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/worker/flows.h"
#include "server/worker/loans.h"
#include "server/worker/pool.h"
#include "server/worker/program_cache.h"
#include "server/worker/steps.h"

namespace shunter::worker {

// What work in steps can draw on. They all outlive it.
struct Services {
  Background& background;
  ProgramCache& programs;
  Loans& loans;
  Pool& pool;
  Flows& flows;
};

// Makes the steps of one submission.
class Performer {
 public:
  // `pooled` says whether any operation may name a pooled buffer.
  Performer(Steps& steps, const Services& services, bool pooled)
      : steps(steps), services(services), pooled_(pooled) {}

  // Adds to the next step.
  void Add(hal::Operation operation) { operations_.push_back(std::move(operation)); }
  // Keeps it until the next step has ended.
  void Hold(std::shared_ptr<const void> used) { held_.push_back(std::move(used)); }

  // Runs what has been added, if anything has.
  Task Step(std::string label = {}) { return Take(false, std::move(label)); }
  // Likewise. It returns only if there was nothing to run, or that could not be issued.
  Task LastStep() { return Take(true, {}); }

  Steps& steps;
  const Services& services;

 private:
  Task Take(bool last, std::string label);

  const bool pooled_;
  std::vector<hal::Operation> operations_;
  std::vector<std::shared_ptr<const void>> held_;
};

}  // namespace shunter::worker
