#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cpu/backend.h"
#include "base/file.h"
#include "kernels/cpu/level.h"
#include "tests/support/status_matchers.h"

namespace shunter::cpu {

// Drives one CPU device as a worker would, and owns what the device makes.
class Driver {
 public:
  explicit Driver(uint32_t index = 0, uint64_t memory_budget = 0) {
    device_ = GetBackend()
                  .open({.index = index,
                         .memory_budget = memory_budget,
                         .wake =
                             [this] {
                               const std::lock_guard lock(mutex_);
                               woken_ = true;
                               changed_.notify_one();
                             }})
                  .value();
  }

  hal::Device& device() { return *device_; }

  template <typename Element>
  hal::Span Import(std::vector<Element>& values) {
    memories_.push_back(device_->ImportHost(std::as_writable_bytes(std::span(values))).value());
    return {memories_.back().get(), 0, memories_.back()->size()};
  }

  hal::Executable* Prepare(std::vector<hal::Command> commands, const hal::Resources& resources = {},
                           uint64_t scratch_size = 0) {
    hal::Plan plan = {
        .label = "m/e", .scratch_size = scratch_size, .commands = std::move(commands)};
    return executables_.emplace_back(device_->Prepare(std::move(plan), resources).value()).get();
  }

  hal::Ticket Issue(uint32_t lane, std::vector<hal::Operation> operations) {
    return device_->Issue(lane, {}, issued_.emplace_back(std::move(operations)));
  }

  // All that has ended so far, in the order that Poll gave it.
  const std::vector<hal::Completion>& Poll() {
    device_->Poll(completions_);
    return completions_;
  }

  bool Ended(hal::Ticket ticket) {
    return std::ranges::count(Poll(), ticket, &hal::Completion::ticket) != 0;
  }

  absl::Status Wait(hal::Ticket ticket) {
    while (!Ended(ticket)) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return std::exchange(woken_, false); });
    }
    return std::ranges::find(completions_, ticket, &hal::Completion::ticket)->status;
  }

  absl::Status Run(hal::Executable* executable, std::vector<hal::Span> bindings) {
    return Wait(Issue(0, {hal::Run{executable, std::move(bindings)}}));
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  std::unique_ptr<hal::Device> device_;
  std::vector<std::unique_ptr<hal::Memory>> memories_;
  std::vector<std::unique_ptr<hal::Executable>> executables_;
  std::deque<std::vector<hal::Operation>> issued_;
  std::vector<hal::Completion> completions_;
};

inline hal::Range Binding(uint32_t index, uint64_t size) {
  return {hal::Range::Space::kBinding, index, 0, size};
}

// The library built from kernels.c whose `variant` returns 1 or 2. The second cannot be unloaded.
inline std::span<const std::byte> Library(int variant) {
  static const std::string files[] = {ReadFile(FIRST_LIBRARY, 1 << 24).value(),
                                      ReadFile(SECOND_LIBRARY, 1 << 24).value()};
  return std::as_bytes(std::span(files[variant - 1]));
}

inline hal::KernelSource SourceOf(const std::string& symbol, int variant = 1) {
  return {
      symbol,
      {{.architecture = NameOf(Level::kBaseline), .bytes = Library(variant), .symbol = symbol}}};
}

}  // namespace shunter::cpu
