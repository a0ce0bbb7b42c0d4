#include "server/worker/stepper.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/module/limits.h"

namespace shunter::worker {
namespace {

constexpr uint64_t kSlotBytes = sizeof(int64_t);
constexpr uint64_t kMailboxBytes = 4096;
static_assert((module::kMaxVariables + 1) * kSlotBytes <= kMailboxBytes);

bool IsRun(const hal::Operation& operation) { return std::holds_alternative<hal::Run>(operation); }

template <typename Number>
int64_t Widen(const std::byte* bytes) {
  Number number = 0;
  std::memcpy(&number, bytes, sizeof number);
  return static_cast<int64_t>(number);
}

}  // namespace

Stepper::Stepper(std::shared_ptr<const Work> work, ProgramCache& programs, Loans& loans,
                 Ready ready)
    : work_(std::move(work)),
      script_(*work_->script),
      programs_(programs),
      loans_(loans),
      ready_(std::move(ready)),
      run_(std::ranges::find_if(work_->operations, IsRun)),
      values_(work_->call.layout.dimensions),
      borrowed_(script_.kept_buffers + 1),
      operations_(work_->operations.begin(), run_) {
  values_.resize(script_.names.size());
}

void Stepper::Advance() {
  // `ready` may end the call.
  const std::shared_ptr<Stepper> self = shared_from_this();
  const absl::StatusOr<uint32_t> next = program_ ? FindNext() : 0;
  if (!next.ok()) return ready_(next.status());
  operations_.clear();
  stage_ = *next;
  if (stage_ == module::Script::kEnd) {
    AddLastOperations();
    return ready_(absl::OkStatus());
  }
  const auto found = programs_.FindStage(work_->loaded, *work_->entry_point, work_->call.layout,
                                         {&script_, stage_, values_}, interest_);
  found->Then([weak = weak_from_this()](const Eventual<Program>::Result& program) {
    const std::shared_ptr<Stepper> stepper = weak.lock();
    if (!stepper) return;
    if (!program.ok()) return stepper->ready_(program.status());
    stepper->program_ = *program;
    stepper->Borrow();
  });
}

absl::StatusOr<uint32_t> Stepper::FindNext() {
  const module::Script::Stage& stage = script_.stages[stage_];
  for (size_t slot = 0; slot < stage.reads.size(); ++slot) {
    values_[stage.reads[slot].variable] = ValueAt(slot);
  }
  if (!stage.test) return stage.next;
  if (ValueAt(stage.reads.size()) == 0) return stage.otherwise;
  if (!stage.test->command->has_while_()) return stage.next;
  int64_t& passes = passes_[stage.test->number];
  if (!stage.repeats) passes = 0;
  if (passes++ < program_->step.cap) return stage.next;
  return absl::AbortedError(absl::StrCat(work_->entry_point->label(), ": ", stage.test->Label(),
                                         ": the condition still holds after the cap of ",
                                         program_->step.cap, " passes"));
}

int64_t Stepper::ValueAt(size_t slot) const {
  const std::byte* bytes = &borrowed_.back()->pages.bytes()[slot * kSlotBytes];
  switch (program_->step.fetches[slot].type) {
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

void Stepper::Borrow() {
  const auto has = [&](size_t place, Loans::Need need) {
    Loans::Loan& loan = borrowed_[place];
    // Only a loop's own buffer grows, and it owes nothing to the pass before.
    if (!loan || loan->memory->size() < need.size) loan = loans_.Take(need);
    if (loan) return true;
    loans_.Make(need, [weak = weak_from_this(), place](absl::StatusOr<Loans::Loan> made) {
      const std::shared_ptr<Stepper> stepper = weak.lock();
      if (!stepper) return;
      if (!made.ok()) {
        return stepper->ready_(
            WithContext(made.status(), stepper->work_->entry_point->label() + ": scratch"));
      }
      stepper->borrowed_[place] = *std::move(made);
      stepper->Borrow();
    });
    return false;
  };
  if (!has(script_.kept_buffers, {kMailboxBytes, true})) return;
  for (const auto& [place, size] : program_->step.kept) {
    if (!has(place, {size})) return;
  }
  Compose();
  ready_(absl::OkStatus());
}

void Stepper::Compose() {
  hal::Run run = {program_->executable.get(), std::get<hal::Run>(*run_).bindings};
  for (const auto& [place, size] : program_->step.kept) {
    run.bindings.push_back({borrowed_[place]->memory.get(), 0, size});
  }
  if (run.executable != nullptr) operations_.emplace_back(run);
  hal::Span slot = {borrowed_.back()->memory.get()};
  for (const hal::View& fetch : program_->step.fetches) {
    const hal::Span& whole = run.bindings[fetch.range.index];
    slot.size = fetch.range.size;
    operations_.emplace_back(
        hal::Transfer{{whole.memory, whole.offset + fetch.range.offset, slot.size}, slot});
    slot.offset += kSlotBytes;
  }
  const module::Script::Stage& stage = script_.stages[stage_];
  if (!stage.test && stage.next == module::Script::kEnd) AddLastOperations();
}

void Stepper::AddLastOperations() {
  operations_.insert(operations_.end(), std::next(run_), work_->operations.end());
  last_ = true;
}

}  // namespace shunter::worker
