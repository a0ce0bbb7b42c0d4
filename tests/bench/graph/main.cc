// The baseline of `./dev bench dispatch`: a bare CUDA graph of dependent launches, in process.
//
//   shunter-bench-graph CUBIN DISPATCHES THREADS LAUNCHES ROUNDS
//
// The cubin's `step` adds 1 to one float for each thread. Each round launches the graph LAUNCHES
// times and then waits. It prints the median round's milliseconds per launch.

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "backends/cuda/kernel.h"
#include "backends/cuda/memory.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/status.h"

namespace shunter::cuda {
namespace {

absl::StatusOr<double> Measure(const char* cubin_path, uint32_t dispatches, uint32_t threads,
                               uint32_t launches, uint32_t rounds) {
  ASSIGN_OR_RETURN(const auto context, Context::Open(0));
  ASSIGN_OR_RETURN(const std::string cubin, ReadFile(cubin_path, 1 << 24));
  ASSIGN_OR_RETURN(const Module module, LoadModule(cubin.data()));
  Function step = {.block = {threads, 1, 1}};
  RETURN_IF_ERROR(CUDA_CALL(cuModuleGetFunction, &step.handle, module.get(), "step"));
  ASSIGN_OR_RETURN(const auto allocator, Allocator::Create(*context));
  ASSIGN_OR_RETURN(const auto data, allocator->AllocateZeroed(threads * sizeof(float)));
  ASSIGN_OR_RETURN(const Stream stream, CreateStream());

  const auto launch_chain = [&] {
    for (uint32_t index = 0; index < dispatches; ++index) {
      RETURN_IF_ERROR(step.Call({1, 1, 1}, {stream.get()}, data->address()));
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const Graph graph, Capture(stream.get(), launch_chain));
  ASSIGN_OR_RETURN(const GraphExec executable, Instantiate(graph.get()));

  std::vector<double> times;
  for (uint32_t round = 0; round <= rounds; ++round) {
    const Time start = Clock::now();
    for (uint32_t index = 0; index < launches; ++index) {
      RETURN_IF_ERROR(CUDA_CALL(cuGraphLaunch, executable.get(), stream.get()));
    }
    RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream.get()));
    const std::chrono::duration<double, std::milli> taken = Clock::now() - start;
    // The first round warms up.
    if (round > 0) times.push_back(taken.count() / launches);
  }

  std::vector<float> sums(threads);
  RETURN_IF_ERROR(CUDA_CALL(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(sums.data()),
                            data->address(), data->size(), stream.get()));
  RETURN_IF_ERROR(CUDA_CALL(cuStreamSynchronize, stream.get()));
  if (sums != std::vector<float>(threads, (rounds + 1) * launches * dispatches)) {
    return absl::DataLossError("the chain gave the wrong sums");
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

absl::StatusOr<double> Run(std::span<char*> words) {
  std::array<uint32_t, 4> counts = {};
  bool valid = words.size() == 1 + counts.size();
  for (size_t index = 0; valid && index < counts.size(); ++index) {
    valid = absl::SimpleAtoi(words[1 + index], &counts[index]) && counts[index] > 0;
  }
  if (!valid) return absl::InvalidArgumentError("give CUBIN DISPATCHES THREADS LAUNCHES ROUNDS");
  return Measure(words[0], counts[0], counts[1], counts[2], counts[3]);
}

}  // namespace
}  // namespace shunter::cuda

int main(int argc, char** argv) {
  const absl::StatusOr<double> milliseconds = shunter::cuda::Run({argv + 1, argv + argc});
  if (!milliseconds.ok()) {
    std::cerr << milliseconds.status() << '\n';
    return 1;
  }
  std::cout << *milliseconds << '\n';
}
