#include "server/worker/stepper.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "server/module/limits.h"

namespace shunter::worker {
namespace {

constexpr uint64_t kSlotBytes = sizeof(int64_t);

bool IsRun(const hal::Operation& operation) { return std::holds_alternative<hal::Run>(operation); }

template <typename Number>
int64_t Widen(const std::byte* bytes) {
  Number number = 0;
  std::memcpy(&number, bytes, sizeof number);
  return static_cast<int64_t>(number);
}

int64_t IntegerAt(const std::byte* bytes, DataType type) {
  switch (type) {
    case DataType::kBool:
      return Widen<uint8_t>(bytes) != 0 ? 1 : 0;
    case DataType::kI8:
      return Widen<int8_t>(bytes);
    case DataType::kI16:
      return Widen<int16_t>(bytes);
    case DataType::kI32:
      return Widen<int32_t>(bytes);
    case DataType::kU8:
      return Widen<uint8_t>(bytes);
    case DataType::kU16:
      return Widen<uint16_t>(bytes);
    case DataType::kU32:
      return Widen<uint32_t>(bytes);
    default:
      return Widen<int64_t>(bytes);
  }
}

}  // namespace

Stepper::Stepper(Performer& performer, const Work& work)
    : performer_(performer),
      steps_(performer.steps),
      services_(performer.services),
      work_(work),
      script_(*work.script),
      run_(std::ranges::find_if(work.operations, IsRun)),
      values_(work.call.layout.dimensions),
      kept_(script_.kept_buffers) {
  static_assert((module::kMaxVariables + 1) * kSlotBytes <= kMailboxBytes);
  values_.resize(script_.names.size());
}

// Blocks go back in reverse, so that the next such call gets each in the same place.
Stepper::~Stepper() {
  for (auto place = order_.rbegin(); place != order_.rend(); ++place) kept_[*place] = nullptr;
}

Task Stepper::Run() {
  for (auto before = work_.operations.begin(); before != run_; ++before) performer_.Add(*before);
  if (work_.debug == v1::CHECK_NANS) ClearOutputs();
  CO_ASSIGN_OR_RETURN(mailbox_, co_await steps_.Await(services_.loans.OnHost(kMailboxBytes)));
  const absl::Status ran = co_await RunStages();
  // A host call stands before whatever has failed since.
  CO_RETURN_IF_ERROR(co_await Join());
  CO_RETURN_IF_ERROR(ran);
  AddLastOperations();
  co_return co_await performer_.LastStep();
}

Task Stepper::RunStages() {
  const bool may_flow =
      services_.flows.possible() && !work_.pooled && work_.debug == v1::NO_DEBUGGING;
  while (stage_ != module::Script::kEnd) {
    if (host_call_ && !host_call_->outcome->pending()) CO_RETURN_IF_ERROR(co_await Join());
    bool ran = false;
    if (may_flow && !script_.stages[stage_].reach.empty())
      CO_RETURN_IF_ERROR(co_await TryFlow(ran));
    if (!ran) CO_RETURN_IF_ERROR(co_await RunStage());
  }
  co_return absl::OkStatus();
}

Task Stepper::RunStage() {
  const Stage& stage = script_.stages[stage_];
  CO_ASSIGN_OR_RETURN(const std::shared_ptr<Program> program,
                      co_await steps_.Await(FindStage(), "a stage to be prepared"));
  CO_RETURN_IF_ERROR(co_await BorrowKept(*program));
  const Spans bindings = BindingsOf(*program);
  if (!program->pieces.empty()) CO_RETURN_IF_ERROR(co_await RunPieces(*program, bindings));
  if (program->executable) {
    performer_.Add(hal::Run{program->executable.get(), bindings});
    performer_.Hold(program);
  }
  uint64_t slot = 0;
  for (const module::HostStep::Fetch& fetch : program->step.fetches) {
    performer_.Add(hal::Transfer{Locate(fetch.range, bindings),
                                 {mailbox_->memory.get(), kSlotBytes * slot++, fetch.range.size}});
  }
  if (stage.action) {
    CO_RETURN_IF_ERROR(co_await Act(*stage.action, program->step, bindings));
  } else if (stage.test || stage.next != module::Script::kEnd) {
    CO_RETURN_IF_ERROR(co_await performer_.Step());
  }
  CO_ASSIGN_OR_RETURN(stage_, FindNext(program->step));
  co_return absl::OkStatus();
}

std::shared_ptr<Eventual<Program>> Stepper::FindStage() {
  return services_.programs.FindStage(work_.loaded, *work_.entry_point, work_.call.layout,
                                      {&script_, stage_, values_}, work_.debug, interest_);
}

Task Stepper::BorrowKept(const Program& program, bool optional) {
  for (const module::HostStep::Kept& kept : program.step.kept) {
    Loans::Loan& loan = kept_[kept.buffer];
    if (loan && loan->memory->size() >= kept.size) continue;
    auto made = co_await steps_.Await(services_.loans.OnDevice(kept.size, optional), "memory");
    CO_RETURN_IF_ERROR(WithContext(made.status(), Name("scratch")));
    // Only a loop's own buffer grows, and it owes nothing to the pass before.
    if (loan) {
      performer_.Hold(loan);
    } else {
      order_.push_back(kept.buffer);
    }
    loan = *std::move(made);
    // It may hold another client's data, which a callback or a file would get.
    if (work_.attachments.empty() && work_.debug != v1::CHECK_NANS) continue;
    performer_.Add(hal::Clear{{loan->memory.get(), 0, loan->memory->size()}});
  }
  co_return absl::OkStatus();
}

Stepper::Spans Stepper::BindingsOf(const Program& program) const {
  Spans bindings = std::get<hal::Run>(*run_).bindings;
  for (const auto& [place, size] : program.step.kept) {
    bindings.push_back({kept_[place]->memory.get(), 0, size});
  }
  return bindings;
}

hal::Span Stepper::Locate(const hal::Range& range, const Spans& bindings) const {
  if (range.space == hal::Range::Space::kWeight) {
    return {work_.loaded->resources.weights[range.index], range.offset, range.size};
  }
  const hal::Span& whole = bindings[range.index];
  return {whole.memory, whole.offset + range.offset, range.size};
}

void Stepper::AddLastOperations() {
  for (auto after = std::next(run_); after != work_.operations.end(); ++after) {
    performer_.Add(*after);
  }
}

absl::StatusOr<uint32_t> Stepper::FindNext(const module::HostStep& step) {
  const Stage& stage = script_.stages[stage_];
  for (size_t slot = 0; slot < stage.reads.size(); ++slot) {
    values_[stage.reads[slot].variable] = ValueAt(step, slot);
  }
  if (!stage.test) return stage.next;
  if (ValueAt(step, stage.reads.size()) == 0) return stage.otherwise;
  if (!stage.test->command->has_while_()) return stage.next;
  int64_t& passes = passes_[stage.test->number];
  if (!stage.repeats) passes = 0;
  if (passes++ < step.cap) return stage.next;
  return PassedCap(stage, step.cap);
}

int64_t Stepper::ValueAt(const module::HostStep& step, size_t slot) const {
  const module::HostStep::Fetch& fetch = step.fetches[slot];
  return std::clamp(IntegerAt(&mailbox_->pages.bytes()[slot * kSlotBytes], fetch.type), fetch.least,
                    fetch.most);
}

absl::Status Stepper::PassedCap(const Stage& stage, int64_t cap) const {
  return absl::AbortedError(absl::StrCat(
      Name(stage.test->Label()), ": the condition still holds after the cap of ", cap, " passes"));
}

std::string Stepper::Name(const std::string& command) const {
  return work_.entry_point->label() + ": " + command;
}

}  // namespace shunter::worker
