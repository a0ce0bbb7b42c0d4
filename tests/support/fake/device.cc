#include "tests/support/fake/device.h"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/status.h"
#include "gtest/gtest.h"

namespace shunter::fake {
namespace {

struct Memory : hal::Memory {
  explicit Memory(std::span<std::byte> imported) : bytes(imported) {}
  Memory(uint64_t size, std::atomic<uint64_t>& in_use)
      : owned(size), bytes(owned), counter(&in_use) {
    in_use += size;
  }
  ~Memory() override {
    if (counter != nullptr) *counter -= owned.size();
  }
  uint64_t size() const override { return bytes.size(); }

  std::vector<std::byte> owned;
  std::span<std::byte> bytes;
  std::atomic<uint64_t>* counter = nullptr;
};

struct Executable : hal::Executable {
  hal::Plan plan;
  hal::Resources resources;
  std::optional<hal::Flow> flow;
};

std::span<std::byte> BytesOf(const hal::Span& span) {
  return static_cast<const Memory*>(span.memory)->bytes.subspan(span.offset, span.size);
}

void Execute(const hal::Transfer& transfer) {
  std::ranges::copy(BytesOf(transfer.from), BytesOf(transfer.to).begin());
}

void Execute(const hal::Clear& clear) {
  std::ranges::fill(BytesOf(clear.to), std::byte{clear.byte});
}

// The fake loads no ONNX model.
void Execute(const hal::Infer& /*infer*/) { std::abort(); }

void Execute(const hal::Run& run);

void Execute(const hal::Flow& flow) {
  auto& state = *reinterpret_cast<hal::Flow::State*>(BytesOf(flow.state).data());
  for (int left = 3; left > 0 && state.stage < flow.stages.size(); --left) {
    const hal::Flow::Stage& stage = flow.stages[state.stage];
    if (stage.run.executable != nullptr) Execute(stage.run);
    const bool holds =
        !stage.condition || std::ranges::any_of(BytesOf(*stage.condition),
                                                [](auto byte) { return byte != std::byte{0}; });
    if (holds && stage.loop) {
      int64_t& passes = state.passes[*stage.loop];
      passes = (stage.repeats ? passes : 0) + 1;
      state.capped = passes > stage.cap ? 1 : 0;
      if (state.capped != 0) return;
    }
    state.stage = holds ? stage.next : stage.otherwise;
  }
}

void Execute(const hal::Run& run) {
  const auto& executable = static_cast<const Executable&>(*run.executable);
  if (executable.flow) return Execute(*executable.flow);
  Memory scratch({});
  scratch.owned.resize(executable.plan.scratch_size);
  scratch.bytes = scratch.owned;
  const auto resolve = [&](const hal::Range& range) {
    hal::Span base = {&scratch};
    if (range.space == hal::Range::Space::kBinding) base = run.bindings[range.index];
    if (range.space == hal::Range::Space::kWeight)
      base = {executable.resources.weights[range.index]};
    return hal::Span{base.memory, base.offset + range.offset, range.size};
  };
  for (const hal::Command& command : executable.plan.commands) {
    if (const auto* copy = std::get_if<hal::Copy>(&command.operation)) {
      Execute(hal::Transfer{resolve(copy->from), resolve(copy->to)});
    } else if (const auto* fill = std::get_if<hal::Fill>(&command.operation)) {
      Execute(hal::Clear{resolve(fill->to), fill->byte});
    }
  }
}

}  // namespace

Device::Device(const hal::Capabilities& capabilities)
    : info_{.target = "cpu", .memory_bytes = kMemoryBytes, .capabilities = capabilities},
      lanes_(capabilities.compute_lanes + 1 + capabilities.model_lanes) {}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::Allocate(uint64_t size) {
  if (size > kMemoryBytes - bytes_allocated)
    return absl::ResourceExhaustedError("the fake is full");
  return std::make_unique<Memory>(size, bytes_allocated);
}

absl::StatusOr<hal::SharedMemory> Device::AllocateShared(uint64_t size) {
  ASSIGN_OR_RETURN(auto memory, Allocate(size));
  return hal::SharedMemory{std::move(memory), hal::FdKind::kHost,
                           UniqueFd(eventfd(0, EFD_CLOEXEC))};
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::ImportHost(std::span<std::byte> bytes) {
  return std::make_unique<Memory>(bytes);
}

absl::StatusOr<std::unique_ptr<hal::Memory>> Device::LoadWeight(std::span<const std::byte> bytes) {
  ASSIGN_OR_RETURN(auto memory, Allocate(bytes.size()));
  std::ranges::copy(bytes, BytesOf({memory.get(), 0, bytes.size()}).begin());
  ++weights_loaded;
  return memory;
}

absl::StatusOr<std::unique_ptr<hal::Kernel>> Device::LoadKernel(const hal::KernelSource&) {
  return std::make_unique<hal::Kernel>();
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::Prepare(hal::Plan plan,
                                                                 const hal::Resources& resources) {
  auto executable = std::make_unique<Executable>();
  executable->plan = std::move(plan);
  executable->resources = resources;
  ++plans_prepared;
  return executable;
}

absl::StatusOr<std::unique_ptr<hal::Executable>> Device::PrepareFlow(const hal::Flow& flow) {
  auto executable = std::make_unique<Executable>();
  executable->flow = flow;
  ++flows_prepared;
  return executable;
}

hal::Ticket Device::Issue(uint32_t lane, std::span<const hal::Ticket> waits,
                          std::span<const hal::Operation> operations) {
  EXPECT_TRUE(info_.capabilities.chains_work || waits.empty());
  for (const hal::Ticket& wait : waits) {
    const Lane& other = lanes_.at(wait.lane);
    EXPECT_GT(wait.sequence, other.ended - other.unpolled.size()) << "a wait was already polled";
    EXPECT_LE(wait.sequence, other.ended + other.running.size()) << "a wait was never issued";
  }
  for (const hal::Operation& operation : operations) {
    EXPECT_FALSE(lane >= info_.capabilities.compute_lanes &&
                 std::holds_alternative<hal::Run>(operation));
  }
  Lane& own = lanes_.at(lane);
  own.running.push_back({{waits.begin(), waits.end()}, operations});
  return {lane, own.ended + own.running.size()};
}

void Device::Poll(std::vector<hal::Completion>& completions) {
  for (Lane& lane : lanes_) {
    std::ranges::move(std::exchange(lane.unpolled, {}), std::back_inserter(completions));
  }
  if (health_.ok()) return;
  for (const hal::Ticket ticket : Runnable()) End(ticket, health_);
}

std::vector<hal::Ticket> Device::Runnable() const {
  const auto ended = [this](hal::Ticket wait) { return wait.sequence <= lanes_[wait.lane].ended; };
  std::vector<hal::Ticket> runnable;
  for (uint32_t index = 0; index < lanes_.size(); ++index) {
    const Lane& lane = lanes_[index];
    if (!lane.running.empty() && std::ranges::all_of(lane.running.front().waits, ended)) {
      runnable.push_back({index, lane.ended + 1});
    }
  }
  return runnable;
}

void Device::End(hal::Ticket ticket, absl::Status status) {
  ASSERT_EQ(std::ranges::count(Runnable(), ticket), 1) << "that work cannot end yet";
  Lane& lane = lanes_[ticket.lane];
  for (const hal::Operation& operation : lane.running.front().operations) {
    if (status.ok()) std::visit([](const auto& one) { Execute(one); }, operation);
  }
  lane.running.pop_front();
  ++lane.ended;
  lane.unpolled.push_back({ticket, std::move(status)});
}

}  // namespace shunter::fake
