#include "backends/cpu/executable.h"

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backends/cpu/allocator.h"
#include "backends/cpu/bulk.h"
#include "backends/cpu/kernel_loader.h"
#include "base/status.h"
#include "kernels/abi.h"

namespace shunter::cpu {
namespace {

shunter_argument ToAbi(const hal::Argument& argument, TiledGemm::Locate locate) {
  shunter_argument result = {};
  if (const auto* buffer = std::get_if<hal::BufferArgument>(&argument)) {
    result.buffer = {locate(buffer->range), buffer->range.size};
  } else if (const auto* i32 = std::get_if<int32_t>(&argument)) {
    result.i32 = *i32;
  } else if (const auto* i64 = std::get_if<int64_t>(&argument)) {
    result.i64 = *i64;
  } else if (const auto* f32 = std::get_if<float>(&argument)) {
    result.f32 = *f32;
  } else if (const auto* f64 = std::get_if<double>(&argument)) {
    result.f64 = *f64;
  }
  return result;
}

// Workgroups are numbered with the first axis changing fastest.
absl::Status RunWorkgroups(const LoadedKernel& kernel, shunter_call call, uint64_t begin,
                           uint64_t end) {
  call.workgroup[0] = begin % call.grid[0];
  call.workgroup[1] = begin / call.grid[0] % call.grid[1];
  call.workgroup[2] = begin / call.grid[0] / call.grid[1];
  for (; begin < end; ++begin) {
    if (const int32_t code = kernel.function(&call); code != 0) {
      return absl::AbortedError(absl::StrCat("kernel ", Quote(kernel.name), " returned error ",
                                             code, " in workgroup [",
                                             absl::StrJoin(call.workgroup, ","), "]"));
    }
    for (int axis = 0; axis < 3 && ++call.workgroup[axis] == call.grid[axis]; ++axis) {
      call.workgroup[axis] = 0;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executable>> Executable::Create(hal::Plan plan,
                                                               hal::Resources resources,
                                                               Level level, ThreadPool& pool) {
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
    }
  }
  return executable;
}

Executable::Executable(hal::Plan plan, hal::Resources resources, ThreadPool& pool)
    : plan_(std::move(plan)),
      resources_(std::move(resources)),
      pool_(pool),
      steps_(plan_.commands.size()) {}

absl::Status Executable::Run(std::span<const hal::Span> bindings, std::byte* scratch) {
  const auto locate = [&](const hal::Range& range) -> std::byte* {
    if (range.size == 0) return nullptr;
    switch (range.space) {
      case hal::Range::Space::kBinding:
        return AddressOf(bindings[range.index]) + range.offset;
      case hal::Range::Space::kWeight:
        return AddressOf({resources_.weights[range.index], range.offset, range.size});
      default:
        return scratch + range.offset;
    }
  };
  const Time start = Clock::now();
  for (size_t i = 0; i < steps_.size(); ++i) {
    const hal::Command& command = plan_.commands[i];
    if (const absl::Status status = RunCommand(command, steps_[i], locate); !status.ok()) {
      // A run that ends early can show that the plan is slow, but not that it is quick.
      pace_.Record(Clock::now() - start + kQuick);
      return WithContext(status, plan_.label + ": " + command.label);
    }
  }
  pace_.Record(Clock::now() - start);
  return absl::OkStatus();
}

absl::Status Executable::RunCommand(const hal::Command& command, Step& step,
                                    TiledGemm::Locate locate) {
  if (const auto* dispatch = std::get_if<hal::Dispatch>(&command.operation)) {
    return RunDispatch(*dispatch, step, locate);
  }
  if (const auto* copy = std::get_if<hal::Copy>(&command.operation)) {
    CopyBytes(pool_, locate(copy->from), locate(copy->to), copy->to.size);
    return absl::OkStatus();
  }
  if (const auto* fill = std::get_if<hal::Fill>(&command.operation)) {
    FillBytes(pool_, fill->byte, locate(fill->to), fill->to.size);
    return absl::OkStatus();
  }
  return Spread(step, step.gemm->tiles(),
                [&](uint64_t begin, uint64_t end) { return step.gemm->Run(begin, end, locate); });
}

absl::Status Executable::RunDispatch(const hal::Dispatch& dispatch, Step& step,
                                     TiledGemm::Locate locate) {
  absl::InlinedVector<shunter_argument, 16> arguments;
  for (const hal::Argument& argument : dispatch.arguments)
    arguments.push_back(ToAbi(argument, locate));
  const auto& grid = dispatch.grid;
  const shunter_call call = {.abi_version = SHUNTER_ABI_VERSION,
                             .argument_count = static_cast<uint32_t>(arguments.size()),
                             .arguments = arguments.data(),
                             .grid = {grid[0], grid[1], grid[2]}};
  const auto& kernel = static_cast<const LoadedKernel&>(*resources_.kernels[dispatch.kernel]);
  return Spread(step, uint64_t{grid[0]} * grid[1] * grid[2], [&](uint64_t begin, uint64_t end) {
    return RunWorkgroups(kernel, call, begin, end);
  });
}

absl::Status Executable::Spread(Step& step, uint64_t count, ThreadPool::Body body) {
  if (count == 1) return body(0, 1);
  std::atomic<Duration::rep> total = 0;
  const auto timed = [&](uint64_t begin, uint64_t end) {
    const Time start = Clock::now();
    absl::Status status = body(begin, end);
    total += (Clock::now() - start).count();
    return status;
  };
  RETURN_IF_ERROR(step.pace.quick() ? timed(0, count) : pool_.ParallelFor(count, timed));
  step.pace.Record(Duration(total));
  return absl::OkStatus();
}

}  // namespace shunter::cpu
