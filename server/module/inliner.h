// Lays a stage's commands, and those of the functions that they call, end to end in one plan.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "backends/hal/plan.h"
#include "server/module/frame.h"
#include "server/module/operands.h"

namespace shunter::module {

// Of a call, a hook or a host call, those that are only read first.
absl::StatusOr<std::vector<hal::View>> PlanTensors(Frame& frame, const v1::Command& command);

// These come before all else, since they say best what is wrong.
absl::Status CheckRequirements(Frame& frame, const v1::Program& program);
absl::Status CheckRequirements(Frame& frame, std::span<const ListedCommand> commands);

class Inliner {
 public:
  // `plan` has its bindings by the first use, and outlives this.
  Inliner(const Module& module, std::string_view target, hal::Plan& plan)
      : module_(module), target_(target), plan_(plan) {}

  // Binds it to a range whose index is a place in scratch_sizes().
  absl::Status AddScratch(Frame& frame, const v1::Scratch& scratch);

  // None is a host step, and their requirements have been checked.
  absl::Status AddCommands(Frame& frame, std::span<const ListedCommand> commands) {
    return AddCommands(Scope{frame}, commands);
  }

  const std::vector<uint64_t>& scratch_sizes() const { return scratch_sizes_; }
  const std::vector<DataType>& scratch_types() const { return scratch_types_; }

 private:
  // Where a list of commands stands.
  struct Scope {
    Frame& frame;
    // Goes before the commands' labels.
    std::string prefix;
    // The call that is running these commands, and where it stands. A splice has those of the list
    // in which it is written.
    const v1::Call* call = nullptr;
    const Scope* caller = nullptr;
    // Whether that call, or one further out, has splices.
    bool spliced = false;
  };

  using Tensors = std::vector<hal::View>;

  absl::Status AddCommands(const Scope& scope, std::span<const ListedCommand> commands);
  absl::Status AddCommand(const Scope& scope, const ListedCommand& listed);
  absl::Status AddCall(const Scope& scope, const v1::Call& call, const Tensors& tensors);
  absl::Status AddHook(const Scope& scope, const v1::Hook& hook, const Tensors& tensors);
  absl::Status AddSplice(const Scope& owner, const v1::Splice& splice, const Tensors& tensors);
  // `block` is a Program or a Splice.
  template <typename Block>
  absl::Status AddBlock(const Scope& scope, const Block& block);
  absl::Status Bind(Frame& frame, const shunter::v1::Parameter& parameter, const Shape& expected,
                    const hal::View& tensor) const;
  absl::Status CheckAlignment(const std::string& what, const hal::Range& range,
                              uint32_t needed) const;
  // Counts bytes of the manifest each time that they are expanded.
  absl::Status Charge(uint64_t bytes);

  const Module& module_;
  const std::string_view target_;
  hal::Plan& plan_;
  std::vector<uint64_t> scratch_sizes_;
  std::vector<DataType> scratch_types_;
  int depth_ = 0;
  int commands_ = 0;
  uint64_t expanded_bytes_ = 0;
};

}  // namespace shunter::module
