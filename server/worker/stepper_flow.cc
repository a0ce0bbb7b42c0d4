// A call's tests on the device.
//
// A flow's stages are those of a reach, in its order. Any other stage of the script has the number
// kBeyond more than its own, so that the flow stops there.
#include <algorithm>
#include <bit>
#include <cstring>

#include "server/worker/stepper.h"

namespace shunter::worker {
namespace {

constexpr uint32_t kBeyond = hal::Flow::kMaxStages;

// The numbers of their commands.
std::vector<int> ListLoops(const module::Script& script, const std::vector<uint32_t>& reach) {
  std::vector<int> loops;
  for (const uint32_t place : reach) {
    const std::optional<module::ListedCommand>& test = script.stages[place].test;
    if (test && test->command->has_while_() && std::ranges::count(loops, test->number) == 0) {
      loops.push_back(test->number);
    }
  }
  return loops;
}

}  // namespace

Task Stepper::TryFlow(bool& ran) {
  const Stage& start = script_.stages[stage_];
  Shape values = work_.call.layout.dimensions;
  for (const uint32_t variable : start.reach_variables) values.push_back(values_[variable]);
  // The cache would keep an unloaded module.
  if (!work_.loaded->cached) co_return absl::OkStatus();
  const std::shared_ptr<Flows::Reach> reach =
      services_.flows.Visit(work_.loaded->serial, start, values);
  if (reach->visits == Flows::kVisitsBeforePlanning) {
    for (const uint32_t place : start.reach) {
      reach->programs.push_back(services_.programs.PeekStage(
          *work_.loaded, *work_.entry_point, work_.call.layout, {&script_, place, values_}));
    }
  }
  if (reach->refused || reach->programs.empty() || !reach->programs.front()) {
    co_return absl::OkStatus();
  }
  for (const std::shared_ptr<Program>& program : reach->programs) {
    if (!program) continue;
    // The call may never come to the stage that needs it.
    const absl::Status borrowed = co_await BorrowKept(*program, true);
    if (borrowed.ok()) continue;
    reach->refused = true;
    co_return absl::OkStatus();
  }
  const std::shared_ptr<Flows::Flow> flow = Flows::Visit(*reach, ListAddresses(*reach));
  if (flow->visits == Flows::kVisitsBeforeRecording) {
    std::vector<std::shared_ptr<const void>> used(work_.buffers.begin(), work_.buffers.end());
    used.insert(used.end(), kept_.begin(), kept_.end());
    used.push_back(mailbox_);
    services_.flows.Record(*reach, flow, DescribeFlow(start, *reach), std::move(used));
  }
  ran = flow->executable != nullptr;
  if (!ran) co_return absl::OkStatus();
  co_return co_await RunFlow(*reach, flow->executable);
}

// The mailbox is among them, so no two calls have one flow at once.
std::vector<uint64_t> Stepper::ListAddresses(const Flows::Reach& reach) const {
  std::vector<uint64_t> addresses = {mailbox_->serial};
  for (const std::shared_ptr<Buffer>& buffer : work_.buffers) addresses.push_back(buffer->handle);
  for (const hal::Span& span : std::get<hal::Run>(*run_).bindings) {
    addresses.push_back(std::bit_cast<uintptr_t>(span.memory));
    addresses.push_back(span.offset);
  }
  for (const std::shared_ptr<Program>& program : reach.programs) {
    if (!program) continue;
    for (const auto& kept : program->step.kept) addresses.push_back(kept_[kept.buffer]->serial);
  }
  return addresses;
}

hal::Flow Stepper::DescribeFlow(const Stage& start, const Flows::Reach& reach) const {
  static_assert(sizeof(hal::Flow::State) <= kMailboxBytes);
  const std::vector<int> loops = ListLoops(script_, start.reach);
  const auto number = [&](uint32_t place) -> uint32_t {
    const size_t index = std::ranges::find(start.reach, place) - start.reach.begin();
    if (index < start.reach.size() && reach.programs[index]) return index;
    return place == module::Script::kEnd ? place : kBeyond + place;
  };
  hal::Flow flow = {.state = {mailbox_->memory.get(), 0, sizeof(hal::Flow::State)}};
  for (size_t index = 0; index < start.reach.size(); ++index) {
    const Stage& stage = script_.stages[start.reach[index]];
    hal::Flow::Stage& added = flow.stages.emplace_back();
    added.next = number(stage.next);
    added.otherwise = number(stage.otherwise);
    const std::shared_ptr<Program>& program = reach.programs[index];
    if (!program) continue;
    added.run = {program->executable.get(), BindingsOf(*program)};
    if (!stage.test) continue;
    added.condition = Locate(program->step.fetches.front().range, added.run.bindings);
    if (!stage.test->command->has_while_()) continue;
    added.loop = std::ranges::find(loops, stage.test->number) - loops.begin();
    added.repeats = stage.repeats;
    added.cap = program->step.cap;
  }
  return flow;
}

Task Stepper::RunFlow(const Flows::Reach& reach, std::shared_ptr<hal::Executable> flow) {
  const std::vector<uint32_t>& stages = script_.stages[stage_].reach;
  const std::vector<int> loops = ListLoops(script_, stages);
  hal::Flow::State state;
  for (size_t loop = 0; loop < loops.size(); ++loop) state.passes[loop] = passes_[loops[loop]];
  std::byte* const page = mailbox_->pages.bytes().data();
  std::memcpy(page, &state, sizeof state);
  while (state.stage < stages.size()) {
    performer_.Add(hal::Run{flow.get()});
    CO_RETURN_IF_ERROR(co_await performer_.Step(Name("tests on the device")));
    std::memcpy(&state, page, sizeof state);
    if (state.capped != 0) {
      co_return PassedCap(script_.stages[stages.at(state.stage)],
                          reach.programs[state.stage]->step.cap);
    }
    if (host_call_ && host_call_->outcome->failed()) co_return co_await Join();
  }
  for (size_t loop = 0; loop < loops.size(); ++loop) passes_[loops[loop]] = state.passes[loop];
  stage_ = state.stage == module::Script::kEnd ? state.stage : state.stage - kBeyond;
  co_return absl::OkStatus();
}

}  // namespace shunter::worker
