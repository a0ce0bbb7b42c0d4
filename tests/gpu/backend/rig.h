// A CUDA device with a small kernel, and plans made of it.
#pragma once

#include <deque>
#include <vector>

#include "backends/cuda/device.h"
#include "tests/support/status_matchers.h"

namespace shunter::cuda::rig {

using Space = hal::Range::Space;

inline constexpr uint32_t kWords = 64;
inline constexpr uint64_t kBytes = kWords * sizeof(uint32_t);

// `add` sets to[thread] to from[thread] + amount.
inline constexpr std::string_view kPtx = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry add(.param .u64 from, .param .u64 to, .param .u32 amount) {
  .reg .b32 thread, value, step;
  .reg .b64 source, target;
  ld.param.u64 source, [from];
  ld.param.u64 target, [to];
  ld.param.u32 step, [amount];
  mov.u32 thread, %tid.x;
  mad.wide.u32 source, thread, 4, source;
  mad.wide.u32 target, thread, 4, target;
  ld.global.u32 value, [source];
  add.u32 value, value, step;
  st.global.u32 [target], value;
  ret;
}
.visible .entry fault() { trap; }
)";

inline hal::KernelSource SourceOf(const std::string& symbol) {
  return {symbol,
          {{.format = hal::KernelCode::Format::kPtx,
            .architecture = "sm_75",
            .bytes = std::as_bytes(std::span(kPtx)),
            .symbol = symbol,
            .block = {kWords, 1, 1}}}};
}

inline hal::Range Binding(uint32_t index) { return {Space::kBinding, index, 0, kBytes}; }
inline hal::Range Scratch(uint64_t offset) { return {Space::kScratch, 0, offset, kBytes}; }

inline hal::Command Add(hal::Range from, hal::Range to, int32_t amount,
                        std::vector<uint32_t> after = {}) {
  return {"add",
          hal::Dispatch{
              .arguments = {hal::BufferArgument{from}, hal::BufferArgument{to, true}, amount}},
          std::move(after)};
}

inline hal::Plan PlanOf(std::vector<hal::Command> commands, uint64_t scratch_size = 0) {
  return {"m/e", {{kBytes, 16}, {kBytes, 16, true}}, scratch_size, std::move(commands)};
}

// Binding 1 becomes binding 0 plus `length`, by way of scratch.
inline hal::Plan Chain(uint32_t length) {
  std::vector<hal::Command> commands = {Add(Binding(0), Scratch(0), 1)};
  for (uint32_t step = 1; step < length; ++step) {
    commands.push_back(Add(Scratch(0), step + 1 < length ? Scratch(0) : Binding(1), 1, {step - 1}));
  }
  return PlanOf(std::move(commands), kBytes);
}

// Drives a device as a worker would, and owns what the device makes.
class Rig {
 public:
  explicit Rig(const Settings& settings = {}, const hal::DeviceOptions& options = {})
      : device_(Device::Open(options, settings).value()),
        host_(device_->ImportHost(std::as_writable_bytes(std::span(page_))).value()),
        add_(device_->LoadKernel(SourceOf("add")).value()) {
    // Keeps the card's context from one test to the next, since making it can take seconds.
    [[maybe_unused]] static const Context* const kept = Context::Open(0).value().release();
  }

  Device& device() { return *device_; }

  hal::Span Buffer(uint64_t size = kBytes) {
    return {memories_.emplace_back(device_->Allocate(size).value()).get(), 0, size};
  }

  absl::StatusOr<hal::Executable*> Prepare(hal::Plan plan, const hal::Kernel* kernel = nullptr) {
    ASSIGN_OR_RETURN(
        auto executable,
        device_->Prepare(std::move(plan), {{kernel != nullptr ? kernel : add_.get()}}));
    return executables_.emplace_back(std::move(executable)).get();
  }

  hal::Ticket Issue(uint32_t lane, const hal::Operation& operation,
                    const std::vector<hal::Ticket>& waits = {}) {
    ++pending_;
    return device_->Issue(lane, waits, {&issued_.emplace_back(operation), 1});
  }

  // Waits for all issued work, and gives its first failure.
  absl::Status Finish() {
    completions_.clear();
    while (completions_.size() < pending_) device_->Poll(completions_);
    pending_ = 0;
    absl::Status status;
    for (const hal::Completion& completion : completions_) status.Update(completion.status);
    return status;
  }

  // Those of the last Finish.
  const std::vector<hal::Completion>& completions() const { return completions_; }

  std::vector<uint32_t> Read(const hal::Span& span) {
    EXPECT_OK(Finish());
    Issue(device_->info().capabilities.compute_lanes,
          hal::Transfer{span, {host_.get(), 0, span.size}});
    EXPECT_OK(Finish());
    return {page_.begin(), page_.begin() + span.size / sizeof(uint32_t)};
  }

 private:
  alignas(4096) std::array<uint32_t, 1024> page_ = {};
  std::unique_ptr<Device> device_;
  std::unique_ptr<hal::Memory> host_;
  std::unique_ptr<hal::Kernel> add_;
  std::vector<std::unique_ptr<hal::Memory>> memories_;
  std::vector<std::unique_ptr<hal::Executable>> executables_;
  std::deque<hal::Operation> issued_;
  size_t pending_ = 0;
  std::vector<hal::Completion> completions_;
};

inline std::vector<uint32_t> All(uint32_t value) { return std::vector(kWords, value); }

}  // namespace shunter::cuda::rig
