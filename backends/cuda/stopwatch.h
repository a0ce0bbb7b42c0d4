#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/memory.h"
#include "backends/cuda/problem.h"

namespace shunter::cuda {

// Times candidates on buffers of its own, as they will run: from a graph, one behind another, on
// random data, and with weights that are not in the card's cache.
class Stopwatch {
 public:
  static absl::StatusOr<std::unique_ptr<Stopwatch>> Create(const Context& context,
                                                           Allocator& allocator);
  explicit Stopwatch(Allocator& allocator) : allocator_(allocator) {}
  ~Stopwatch();

  // Microseconds for each candidate, or why it does not run. RESOURCE_EXHAUSTED if there is no
  // room for the buffers. A lone candidate is only run twice, so its time is rough.
  absl::StatusOr<std::vector<absl::StatusOr<double>>> Time(const Operands& operands,
                                                           std::span<const Candidate> candidates);

 private:
  using Addresses = std::array<CUdeviceptr, kSlots>;

  absl::Status Arrange(const Operands& operands, uint64_t workspace_size, int repeats);
  absl::Status Randomise(DataType type, uint64_t size);
  absl::StatusOr<double> Measure(const std::function<absl::Status()>& launch);
  absl::StatusOr<double> TimeOnce(const Operator& action);
  absl::StatusOr<double> TimeInGraph(const Operator& action, int repeats, int rounds);

  Allocator& allocator_;
  Stream stream_;
  Event start_;
  Event stop_;
  // Writing this empties the cache.
  std::unique_ptr<Memory> evictor_;
  // Operands, then the workspace.
  std::unique_ptr<Memory> buffer_;
  // For each repeat within a graph.
  std::vector<Addresses> addresses_;
  CUdeviceptr workspace_ = 0;
};

}  // namespace shunter::cuda
