#include "backends/cuda/yield_points.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "kernels/cuda/sources.h"

namespace shunter::cuda {

absl::StatusOr<std::unique_ptr<YieldPoint>> YieldPoint::Create(const Context& context) {
  auto point = std::make_unique<YieldPoint>();
  ASSIGN_OR_RETURN(point->module_, LoadModule(KernelText("give_way.ptx")));
  ASSIGN_OR_RETURN(point->function_.handle,
                   FindFunction(context.card(), point->module_.get(), "give_way"));
  // A multiprocessor divides its memory anew only when it is empty, and the products that are to
  // run beside this need nearly all of it shared.
  RETURN_IF_ERROR(CUDA_CALL(cuFuncSetAttribute, point->function_.handle,
                            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                            CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
  ASSIGN_OR_RETURN(
      point->pinned_page_,
      PinHostMemory(context, std::as_writable_bytes(std::span(point->page_.get(), 1))));
  return point;
}

absl::Status YieldPoint::Launch(std::span<const CUdeviceptr> /*operands*/,
                                CUdeviceptr /*workspace*/, const Target& target) const {
  const uint64_t patience = std::chrono::nanoseconds(kPatience).count();
  return function_.Call({1, 1, 1}, target, pinned_page_->address(), patience);
}

Program WithYieldPoints(Program program, const Operator& point, Duration expected,
                        Duration spacing) {
  using Microseconds = std::chrono::duration<double, std::micro>;
  double left = Microseconds(expected).count();
  double untimed = 0;
  for (const Step& step : program.steps) {
    left -= step.microseconds;
    if (step.microseconds == 0) ++untimed;
  }
  const double guess = std::max(left / std::max(untimed, 1.0), 1.0);
  // For each step, the longest way to its end from a yield point.
  std::vector<double> since;
  since.reserve(program.steps.size());
  for (Step& step : program.steps) {
    double before = 0;
    for (const uint32_t earlier : step.placement.after) before = std::max(before, since[earlier]);
    const double own = step.microseconds == 0 ? guess : step.microseconds;
    if (before > 0 && before + own > Microseconds(spacing).count()) {
      step.prelude = &point;
      before = 0;
    }
    since.push_back(before + own);
  }
  return program;
}

void Holding::Issued(hal::Ticket ticket, std::span<const hal::Ticket> waits, bool yields) {
  if (yields) yielding_.push_back(ticket);
  if (!IsUrgent(ticket.lane)) return;
  ++urgent_;
  for (const hal::Ticket& wait : waits) {
    if (!IsUrgent(wait.lane)) awaited_.push_back(wait);
  }
}

void Holding::Ended(hal::Ticket ticket) {
  if (IsUrgent(ticket.lane)) --urgent_;
  std::erase(awaited_, ticket);
  if (yielding_.empty()) return;
  if (yielding_.front() == ticket) allowance_.reset();
  std::erase(yielding_, ticket);
}

bool Holding::Decide(Time now) {
  const std::optional<Time> since = std::exchange(held_since_, std::nullopt);
  if (since && allowance_) allowance_->Spend(now - *since);
  if (urgent_ == 0 || !awaited_.empty() || yielding_.empty() || now < excused_until_) return false;
  if (!allowance_) allowance_.emplace(now);
  if (allowance_->Left(now) <= Duration::zero()) {
    excused_until_ = now + hal::HoldAllowance::kRespite;
    return false;
  }
  held_since_ = now;
  return true;
}

}  // namespace shunter::cuda
