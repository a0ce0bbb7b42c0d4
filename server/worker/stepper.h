#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/worker/host_job.h"
#include "server/worker/performer.h"
#include "server/worker/work.h"

namespace shunter::worker {

// Takes one call through the stages of its script. A step is a stage's work, and then a copy to the
// host of each value that the host needs.
class Stepper {
 public:
  // Both outlive this.
  Stepper(Performer& performer, const Work& work);
  Stepper(const Stepper&) = delete;
  ~Stepper();

  Task Run();

 private:
  using Stage = module::Script::Stage;
  using Spans = std::vector<hal::Span>;
  // Where values are copied to, or a hal::Flow::State.
  static constexpr uint64_t kMailboxBytes = 4096;

  Task RunStages();
  Task RunStage();
  std::shared_ptr<Eventual<Program>> FindStage();
  Task BorrowKept(const Program& program, bool optional = false);
  Spans BindingsOf(const Program& program) const;
  hal::Span Locate(const hal::Range& range, const Spans& bindings) const;
  void AddLastOperations();
  absl::StatusOr<uint32_t> FindNext(const module::HostStep& step);
  int64_t ValueAt(const module::HostStep& step, size_t slot) const;
  absl::Status PassedCap(const Stage& stage, int64_t cap) const;
  std::string Name(const std::string& command) const;

  // In stepper_host.cc. Act takes the step that is being made.
  Task Act(const module::ListedCommand& action, const module::HostStep& step,
           const Spans& bindings);
  Task CallHost(const module::ListedCommand& action, const module::HostStep& step,
                const Spans& bindings);
  Outcome StartHostCall(const module::v1::HostCall& call, std::shared_ptr<const HostJob> job);
  // Waits for the host call that is under way, if one is.
  Task Join();

  // In stepper_debug.cc.
  void ClearOutputs();
  Task RunPieces(const Program& program, Spans bindings);
  Task Inspect(const hal::View& tensor, const Spans& bindings);

  // In stepper_flow.cc. It moves on from the stage if a flow is ready.
  Task TryFlow(bool& ran);
  std::vector<uint64_t> ListAddresses(const Flows::Reach& reach) const;
  hal::Flow DescribeFlow(const Stage& start, const Flows::Reach& reach) const;
  Task RunFlow(const Flows::Reach& reach, std::shared_ptr<hal::Executable> flow);

  Performer& performer_;
  Steps& steps_;
  const Services& services_;
  const Work& work_;
  const module::Script& script_;
  // The call's own Run, among its operations.
  const std::vector<hal::Operation>::const_iterator run_;

  uint32_t stage_ = 0;
  // For each of the script's names.
  Shape values_;
  // For each loop that has been entered, by its command's number.
  absl::flat_hash_map<int, int64_t> passes_;
  Loans::Loan mailbox_;
  std::vector<Loans::Loan> kept_;
  // Places in `kept_`, as they were first filled.
  std::vector<uint32_t> order_;
  ProgramCache::Interest interest_;

  struct HostCall {
    Outcome outcome;
    // For errors, and for those who ask what the call waits for.
    std::string label;
    std::string callee;
  };
  std::optional<HostCall> host_call_;
};

}  // namespace shunter::worker
