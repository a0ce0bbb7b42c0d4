// A block that has started cannot be stopped, and stream priority does not keep a long program's
// next kernel off the multiprocessors that urgent work leaves free for a moment. So such a program
// gets yield points: kernels of one thread that wait while the host holds a flag up.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backends/cuda/kernel.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/program.h"
#include "backends/hal/device.h"
#include "backends/hal/hold_allowance.h"

namespace shunter::cuda {

// The kernel, and its flag. Thread-safe.
class YieldPoint final : public Operator {
 public:
  // Whatever becomes of the host, no stream waits at one for longer.
  static constexpr Duration kPatience = std::chrono::milliseconds(2);

  static absl::StatusOr<std::unique_ptr<YieldPoint>> Create(const Context& context);

  void Hold(bool on) {
    if (page_->held.load(std::memory_order_relaxed) != (on ? 1 : 0)) page_->held = on ? 1 : 0;
  }

  absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr workspace,
                      const Target& target) const override;

 private:
  struct alignas(4096) Page {
    std::atomic<uint32_t> held = 0;
  };

  Module module_;
  Function function_;
  const std::unique_ptr<Page> page_ = std::make_unique<Page>();
  std::unique_ptr<Memory> pinned_page_;
};

// The program with `point` before enough of its steps that no stretch of several takes over
// `spacing`. What its timed steps leave of `expected` is taken to be spread over the others.
Program WithYieldPoints(Program program, const Operator& point, Duration expected,
                        Duration spacing);

// Says when the flag should be up: while urgent lanes have work, none of which waits for another
// kind of lane, and the work that yields has not used up its allowance.
class Holding {
 public:
  // Urgent lanes are from `first` up to `end`.
  Holding(uint32_t first, uint32_t end) : first_(first), end_(end) {}

  bool IsUrgent(uint32_t lane) const { return lane >= first_ && lane < end_; }
  // Whether Decide is worth calling.
  bool active() const { return urgent_ > 0 || held_since_.has_value(); }

  void Issued(hal::Ticket ticket, std::span<const hal::Ticket> waits, bool yields);
  void Ended(hal::Ticket ticket);
  bool Decide(Time now);

 private:
  const uint32_t first_;
  const uint32_t end_;
  size_t urgent_ = 0;
  std::vector<hal::Ticket> awaited_;
  // The oldest first.
  std::deque<hal::Ticket> yielding_;
  // The oldest's, from when it is first held.
  std::optional<hal::HoldAllowance> allowance_;
  std::optional<Time> held_since_;
  Time excused_until_;
};

}  // namespace shunter::cuda
