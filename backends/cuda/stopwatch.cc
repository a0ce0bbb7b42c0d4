#include "backends/cuda/stopwatch.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "base/status.h"

namespace shunter::cuda {
namespace {

// A graph repeats a candidate for about this long, to hide the cost of launching the graph.
constexpr double kGraphMicroseconds = 300;
constexpr int kMostRepeats = 12;
// Each repeat reads its own copy of a weight up to this size.
constexpr uint64_t kLargestCopiedWeight = uint64_t{16} << 20;
constexpr size_t kFinalists = 3;

// Between 1/32 and 1/16, with a random sign and fraction.
uint64_t RandomElement(DataType type, uint64_t bits) {
  switch (type) {
    case DataType::kF16:
      return (bits & 0x83ff) | 0x2800;
    case DataType::kBf16:
      return (bits & 0x807f) | 0x3d00;
    case DataType::kF32:
      return (bits & 0x807fffff) | 0x3d000000;
    default:
      return (bits & 0x800fffffffffffff) | 0x3fa0000000000000;
  }
}

double OrNever(const absl::StatusOr<double>& time) {
  return time.value_or(std::numeric_limits<double>::infinity());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Stopwatch>> Stopwatch::Create(const Context& context,
                                                             Allocator& allocator) {
  auto stopwatch = std::make_unique<Stopwatch>(allocator);
  ASSIGN_OR_RETURN(stopwatch->stream_, context.CreateOrdinaryStream(Priority::kHigh));
  ASSIGN_OR_RETURN(stopwatch->start_, CreateEvent(CU_EVENT_DEFAULT));
  ASSIGN_OR_RETURN(stopwatch->stop_, CreateEvent(CU_EVENT_DEFAULT));
  ASSIGN_OR_RETURN(stopwatch->evictor_,
                   allocator.Allocate(uint64_t{2} * context.card().cache_bytes));
  return stopwatch;
}

Stopwatch::~Stopwatch() {
  if (stream_ != nullptr) Cu().cuStreamSynchronize(stream_.get());
}

absl::StatusOr<std::vector<absl::StatusOr<double>>> Stopwatch::Time(
    const Operands& operands, std::span<const Candidate> candidates) {
  uint64_t workspace_size = 0;
  for (const Candidate& candidate : candidates) {
    workspace_size = std::max(workspace_size, candidate.action->workspace_size());
  }
  const bool lone = candidates.size() == 1;
  RETURN_IF_ERROR(Arrange(operands, workspace_size, lone ? 1 : kMostRepeats));
  std::vector<absl::StatusOr<double>> times;
  for (const Candidate& candidate : candidates) times.push_back(TimeOnce(*candidate.action));
  const double quickest = OrNever(std::ranges::min(times, {}, OrNever));
  if (lone) return times;

  // A single launch includes time on the host, so only the plainly slow are dropped.
  const int repeats = std::clamp<double>(kGraphMicroseconds / quickest, 1, kMostRepeats);
  for (size_t index = 0; index < times.size(); ++index) {
    if (!times[index].ok() || *times[index] > 2 * quickest + 50) continue;
    times[index] = TimeInGraph(*candidates[index].action, repeats, 2);
  }
  std::vector<size_t> order(times.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) { return OrNever(times[index]); });
  for (size_t index : std::span(order).first(std::min(kFinalists, order.size()))) {
    if (!times[index].ok()) break;
    times[index] =
        std::min(*times[index], OrNever(TimeInGraph(*candidates[index].action, repeats, 4)));
  }
  return times;
}

absl::Status Stopwatch::Arrange(const Operands& operands, uint64_t workspace_size, int repeats) {
  addresses_.assign(repeats, {});
  uint64_t size = hal::kAlignment;
  for (size_t slot = 0; slot < kSlots; ++slot) {
    const std::optional<Tensor>& tensor = operands.tensors[slot];
    if (!tensor) continue;
    const bool copied = tensor->constant && tensor->Bytes() <= kLargestCopiedWeight;
    uint64_t offset = 0;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      if (repeat == 0 || copied) {
        offset = size + tensor->alignment % kVectorBytes;
        size = RoundUp(offset + tensor->Bytes(), hal::kAlignment);
      }
      addresses_[repeat][slot] = offset;
    }
  }
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream_.get()));
  if (buffer_ == nullptr || buffer_->size() < size + workspace_size) {
    buffer_.reset();
    ASSIGN_OR_RETURN(buffer_, allocator_.Allocate(size + workspace_size));
  }
  for (Addresses& addresses : addresses_) {
    for (CUdeviceptr& address : addresses) address += address != 0 ? buffer_->address() : 0;
  }
  workspace_ = buffer_->address() + size;
  return Randomise(operands.type(), size);
}

absl::Status Stopwatch::Randomise(DataType type, uint64_t size) {
  std::vector<std::byte> seed(std::min<uint64_t>(size, 8 * 4093));
  std::mt19937_64 random;
  for (size_t offset = 0; offset < seed.size(); offset += SizeOf(type)) {
    const uint64_t element = RandomElement(type, random());
    std::memcpy(&seed[offset], &element, SizeOf(type));
  }
  const CUdeviceptr start = buffer_->address();
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyHtoDAsync, start, seed.data(), seed.size(), stream_.get()));
  for (uint64_t done = seed.size(); done < size; done *= 2) {
    RETURN_IF_ERROR(
        CUDA_CALL(cuMemcpyAsync, start + done, start, std::min(done, size - done), stream_.get()));
  }
  return CUDA_CALL(cuStreamSynchronize, stream_.get());
}

absl::StatusOr<double> Stopwatch::Measure(const std::function<absl::Status()>& launch) {
  // This also keeps the card busy while the host gets the launch ready.
  RETURN_IF_ERROR(
      CUDA_CALL(cuMemsetD8Async, evictor_->address(), 1, evictor_->size(), stream_.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, start_.get(), stream_.get()));
  RETURN_IF_ERROR(launch());
  RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, stop_.get(), stream_.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream_.get()));
  float milliseconds = 0;
  RETURN_IF_ERROR(CUDA_CALL(cuEventElapsedTime, &milliseconds, start_.get(), stop_.get()));
  return 1000.0 * milliseconds;
}

absl::StatusOr<double> Stopwatch::TimeOnce(const Operator& action) {
  const auto launch = [&] {
    return action.Launch(addresses_[0], workspace_, {stream_.get(), Purpose::kTune});
  };
  // The first launch loads the kernel.
  RETURN_IF_ERROR(launch());
  return Measure(launch);
}

absl::StatusOr<double> Stopwatch::TimeInGraph(const Operator& action, int repeats, int rounds) {
  const auto launch_all = [&] {
    for (const Addresses& addresses : std::span(addresses_).first(repeats)) {
      RETURN_IF_ERROR(action.Launch(addresses, workspace_, {stream_.get(), Purpose::kTune}));
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Graph graph, Capture(stream_.get(), launch_all));
  ASSIGN_OR_RETURN(const GraphExec executable, Instantiate(graph.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuGraphUpload, executable.get(), stream_.get()));
  const auto launch = [&] { return CUDA_CALL(cuGraphLaunch, executable.get(), stream_.get()); };
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < rounds; ++round) {
    ASSIGN_OR_RETURN(const double time, Measure(launch));
    best = std::min(best, time / repeats);
  }
  return best;
}

}  // namespace shunter::cuda
