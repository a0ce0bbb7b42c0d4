#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/worker/loans.h"
#include "server/worker/work.h"

namespace shunter::worker {

// Takes one call through the stages of its script. A step is a stage's work, and then a copy to the
// host of each value that decides what comes next. The first step only moves the call's inputs, so
// that a call which is still waiting holds no memory. For the scheduler thread only.
//
//   issue operations() ──► they end well ──► last()? ── no ──► Advance ──► ready ──┐
//          ▲───────────────────────────────────────────────────────────────────────┘
class Stepper : public std::enable_shared_from_this<Stepper> {
 public:
  // With the reason, if the call cannot go on.
  using Ready = std::function<void(const absl::Status&)>;

  Stepper(std::shared_ptr<const Work> work, ProgramCache& programs, Loans& loans, Ready ready);

  std::span<const hal::Operation> operations() const { return operations_; }
  bool last() const { return last_; }

  // Calls `ready`, now or later, unless this is destroyed first.
  void Advance();

 private:
  absl::StatusOr<uint32_t> FindNext();
  int64_t ValueAt(size_t slot) const;
  void Borrow();
  void Compose();
  void AddLastOperations();

  const std::shared_ptr<const Work> work_;
  const module::Script& script_;
  ProgramCache& programs_;
  Loans& loans_;
  const Ready ready_;
  // The call's own Run, among its operations.
  const std::vector<hal::Operation>::const_iterator run_;

  // For each of the script's names.
  Shape values_;
  // For each loop that has been entered, by its command's number.
  absl::flat_hash_map<int, int64_t> passes_;
  // The kept buffers, and then the page that values are copied to.
  std::vector<Loans::Loan> borrowed_;

  uint32_t stage_ = 0;
  // Null in the first step.
  std::shared_ptr<Program> program_;
  ProgramCache::Interest interest_;
  std::vector<hal::Operation> operations_;
  bool last_ = false;
};

}  // namespace shunter::worker
