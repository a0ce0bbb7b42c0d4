// The benchmarks' baselines: bare CUDA, in process.
//
//   shunter-bench-cuda MODE CUBIN COUNT SIZE
//
// The cubin's `step` adds 1 to one float for each of 32 threads. Each mode is timed COUNT times:
//
//   launch   one launch and a stream synchronisation
//   hop      SIZE launches that take turns on two streams, joined by events; per launch
//   graph    50 launches of a graph of SIZE dependent launches; per graph
//   upload   a copy of SIZE bytes from pinned memory

#include "backends/cuda/kernel.h"
#include "backends/cuda/memory.h"
#include "base/file.h"
#include "tests/bench/timing.h"

namespace shunter::cuda {
namespace {

constexpr uint32_t kThreads = 32;
constexpr int kGraphLaunches = 50;

using Result = absl::StatusOr<std::string>;

struct Rig {
  absl::Status Launch(CUstream stream) const { return step.Call({1, 1, 1}, {stream}, data); }
  absl::Status Finish() const { return CUDA_CALL(cuStreamSynchronize, streams[0].get()); }

  Function step = {.block = {kThreads, 1, 1}};
  CUdeviceptr data = 0;
  std::array<Stream, 2> streams;
  // How often the kernel has run.
  uint64_t steps = 0;
};

Result TimeLaunch(Rig& rig, uint64_t count) {
  return bench::Percentiles(count, 1, [&] {
    ++rig.steps;
    RETURN_IF_ERROR(rig.Launch(rig.streams[0].get()));
    return rig.Finish();
  });
}

Result TimeHop(Rig& rig, uint64_t count, uint64_t hops) {
  ASSIGN_OR_RETURN(const Event event, CreateEvent());
  return bench::Percentiles(count, hops, [&] {
    for (uint64_t hop = 0; hop < hops; ++hop, ++rig.steps) {
      RETURN_IF_ERROR(rig.Launch(rig.streams[hop % 2].get()));
      RETURN_IF_ERROR(CUDA_CALL(cuEventRecord, event.get(), rig.streams[hop % 2].get()));
      RETURN_IF_ERROR(CUDA_CALL(cuStreamWaitEvent, rig.streams[1 - hop % 2].get(), event.get(), 0));
    }
    return rig.Finish();
  });
}

Result TimeGraph(Rig& rig, uint64_t count, uint64_t length) {
  CUstream stream = rig.streams[0].get();
  const auto launch_chain = [&] {
    for (uint64_t index = 0; index < length; ++index) RETURN_IF_ERROR(rig.Launch(stream));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Graph graph, Capture(stream, launch_chain));
  ASSIGN_OR_RETURN(const GraphExec executable, Instantiate(graph.get()));
  return bench::Percentiles(count, kGraphLaunches, [&] {
    for (int index = 0; index < kGraphLaunches; ++index, rig.steps += length) {
      RETURN_IF_ERROR(CUDA_CALL(cuGraphLaunch, executable.get(), stream));
    }
    return rig.Finish();
  });
}

Result TimeUpload(Rig& rig, Allocator& allocator, uint64_t count, uint64_t size) {
  decltype(&cuMemHostAlloc) allocate = nullptr;
  SharedLibrary driver("libcuda.so.1");
  driver.Find("cuMemHostAlloc", allocate);
  RETURN_IF_ERROR(driver.status());
  void* pinned = nullptr;
  RETURN_IF_ERROR(DriverStatus(allocate(&pinned, size, 0), "cuMemHostAlloc"));
  std::fill_n(static_cast<char*>(pinned), size, 1);
  ASSIGN_OR_RETURN(const auto target, allocator.Allocate(size));
  return bench::Percentiles(count, 1, [&] {
    RETURN_IF_ERROR(
        CUDA_CALL(cuMemcpyHtoDAsync, target->address(), pinned, size, rig.streams[0].get()));
    return rig.Finish();
  });
}

Result Run(std::span<char*> words) {
  const absl::Status usage = absl::InvalidArgumentError("give MODE CUBIN COUNT SIZE");
  if (words.size() != 4) return usage;
  const std::string_view mode = words[0];
  const uint64_t count = bench::NumberOf(words[2]);
  const uint64_t size = bench::NumberOf(words[3]);
  if (count == 0 || size == 0) return usage;

  ASSIGN_OR_RETURN(const auto context, Context::Open(0));
  ASSIGN_OR_RETURN(const std::string cubin, ReadFile(words[1], 1 << 24));
  ASSIGN_OR_RETURN(const Module module, LoadModule(cubin.data()));
  ASSIGN_OR_RETURN(const auto allocator, Allocator::Create(*context));
  hal::Budget unlimited(0);
  ASSIGN_OR_RETURN(const auto data, allocator->AllocateZeroed(kThreads * sizeof(float), unlimited));
  Rig rig = {.data = data->address()};
  RETURN_IF_ERROR(CUDA_CALL(cuModuleGetFunction, &rig.step.handle, module.get(), "step"));
  for (Stream& stream : rig.streams) {
    ASSIGN_OR_RETURN(stream, CreateStream());
  }

  Result result = usage;
  if (mode == "launch") result = TimeLaunch(rig, count);
  if (mode == "hop") result = TimeHop(rig, count, size);
  if (mode == "graph") result = TimeGraph(rig, count, size);
  if (mode == "upload") result = TimeUpload(rig, *allocator, count, size);

  std::vector<float> sums(kThreads);
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(sums.data()), rig.data,
                            data->size(), rig.streams[0].get()));
  RETURN_IF_ERROR(rig.Finish());
  if (sums == std::vector<float>(kThreads, rig.steps)) return result;
  return absl::DataLossError("the kernel gave the wrong sums");
}

}  // namespace
}  // namespace shunter::cuda

int main(int argc, char** argv) {
  return shunter::bench::Report(shunter::cuda::Run({argv + 1, argv + argc}));
}
