#include "backends/cpu/executable.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backends/cpu/allocator.h"
#include "backends/cpu/bulk.h"
#include "backends/cpu/dispatch.h"
#include "backends/cpu/tile_chain.h"
#include "base/status.h"

namespace shunter::cpu {

absl::StatusOr<std::unique_ptr<Executable>> Executable::Create(hal::Plan plan,
                                                               hal::Resources resources,
                                                               Level level, ThreadPool& pool,
                                                               hal::Scratch& scratch) {
  auto executable = std::make_unique<Executable>(std::move(plan), std::move(resources), pool);
  for (size_t i = 0; i < executable->steps_.size(); ++i) {
    const hal::Command& command = executable->plan_.commands[i];
    if (std::holds_alternative<hal::Convolution>(command.operation) ||
        std::holds_alternative<hal::Attention>(command.operation)) {
      return absl::FailedPreconditionError(
          absl::StrCat(executable->plan_.label, ": ", command.label,
                       ": a cpu device has no convolution or attention"));
    }
    if (const auto* gemm = std::get_if<hal::Gemm>(&command.operation)) {
      executable->steps_[i].gemm = TiledGemm::Create(*gemm, level, pool.width());
    } else if (const auto* dispatch = std::get_if<hal::Dispatch>(&command.operation)) {
      executable->indirect_ |= dispatch->counts.has_value();
    }
  }
  absl::StatusOr<hal::Scratch::Claim> claim = scratch.Reserve(executable->scratch_size_);
  RETURN_IF_ERROR(WithContext(claim.status(), executable->plan_.label + ": scratch"));
  executable->claim_ = *std::move(claim);
  return executable;
}

Executable::Executable(hal::Plan plan, hal::Resources resources, ThreadPool& pool)
    : plan_(std::move(plan)),
      resources_(std::move(resources)),
      pool_(pool),
      steps_(plan_.commands.size()),
      tiles_offset_((plan_.scratch_size + hal::kAlignment - 1) / hal::kAlignment * hal::kAlignment),
      scratch_size_(plan_.scratch_size) {
  for (const hal::TileChain& chain : plan_.chains) {
    scratch_size_ =
        std::max(scratch_size_, tiles_offset_ + CountThreads(chain) * chain.tile_scratch_size);
  }
}

absl::Status Executable::Run(std::span<const hal::Span> bindings, std::byte* scratch,
                             Courtesy& courtesy) {
  const auto locate = [&](const hal::Range& range) -> std::byte* {
    if (range.size == 0) return nullptr;
    switch (range.space) {
      case hal::Range::Space::kBinding:
        return AddressOf(bindings[range.index]) + range.offset;
      case hal::Range::Space::kWeight:
        return AddressOf({resources_.weights[range.index], range.offset, range.size});
      case hal::Range::Space::kScratch:
        return scratch + range.offset;
      default:
        // A chain places these.
        return nullptr;
    }
  };
  const Time start = Clock::now();
  auto chain = plan_.chains.begin();
  for (size_t i = 0; i < steps_.size(); ++i) {
    courtesy.GiveWay();
    absl::Status status;
    if (chain != plan_.chains.end() && chain->begin == i) {
      status = RunChain(*chain, locate, scratch, courtesy);
      i = chain++->end - 1;
    } else if (status = RunCommand(plan_.commands[i], steps_[i], locate, courtesy); !status.ok()) {
      status = WithContext(status, plan_.commands[i].label);
    }
    if (!status.ok()) {
      // A run that ends early can show that the plan is slow, but not that it is quick.
      pace_.Record(Clock::now() - start + kQuick);
      return WithContext(status, plan_.label);
    }
  }
  pace_.Record(Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Executable::RunCommand(const hal::Command& command, Step& step,
                                    TiledGemm::Locate locate, Courtesy& courtesy) {
  if (const auto* dispatch = std::get_if<hal::Dispatch>(&command.operation)) {
    return RunDispatch(*dispatch, step, locate, courtesy);
  }
  if (const auto* copy = std::get_if<hal::Copy>(&command.operation)) {
    CopyBytes(pool_, locate(copy->from), locate(copy->to), copy->to.size);
    return absl::OkStatus();
  }
  if (const auto* fill = std::get_if<hal::Fill>(&command.operation)) {
    FillBytes(pool_, fill->byte, locate(fill->to), fill->to.size);
    return absl::OkStatus();
  }
  return Spread(step, step.gemm->tiles(), courtesy,
                [&](uint64_t begin, uint64_t end) { return step.gemm->Run(begin, end, locate); });
}

absl::Status Executable::RunDispatch(const hal::Dispatch& dispatch, Step& step,
                                     TiledGemm::Locate locate, Courtesy& courtesy) {
  const BoundDispatch bound(dispatch, resources_, locate);
  if (bound.workgroups() == 0) return absl::OkStatus();
  return Spread(step, bound.workgroups(), courtesy,
                [&](uint64_t begin, uint64_t end) { return bound.Run(begin, end); });
}

absl::Status Executable::RunChain(const hal::TileChain& chain, TiledGemm::Locate locate,
                                  std::byte* scratch, Courtesy& courtesy) {
  const uint64_t threads = CountThreads(chain);
  ChainRun run(std::span(plan_.commands).subspan(chain.begin, chain.end - chain.begin), resources_,
               locate, threads);
  const auto work = [&](uint64_t thread, uint64_t /*end*/) {
    return run.Work(scratch + tiles_offset_ + thread * chain.tile_scratch_size, courtesy);
  };
  while (!run.done()) {
    courtesy.GiveWay();
    RETURN_IF_ERROR(Spread(steps_[chain.begin], threads, courtesy, work));
  }
  return absl::OkStatus();
}

uint64_t Executable::CountThreads(const hal::TileChain& chain) const {
  const auto& first = std::get<hal::Dispatch>(plan_.commands[chain.begin].operation);
  return std::min<uint64_t>(pool_.width(), CountWorkgroups(first));
}

absl::Status Executable::Spread(Step& step, uint64_t count, Courtesy& courtesy,
                                ThreadPool::Body body) {
  if (count == 1) return body(0, 1);
  std::atomic<Duration::rep> total = 0;
  const auto timed = [&](uint64_t begin, uint64_t end) {
    const Time start = Clock::now();
    absl::Status status = body(begin, end);
    total += (Clock::now() - start).count();
    return status;
  };
  RETURN_IF_ERROR(step.pace.quick() ? timed(0, count) : pool_.ParallelFor(count, timed, courtesy));
  step.pace.Record(Duration(total));
  return absl::OkStatus();
}

}  // namespace shunter::cpu
