#pragma once

#include <cstdint>
#include <span>

#include "backends/cuda/driver.h"
#include "base/clock.h"

namespace shunter::cuda {

// Why work is being put on a stream. Each purpose belongs to one thread at a time, so it can have
// library handles of its own.
enum class Purpose { kIssue, kPatch, kRecord, kTune };
inline constexpr size_t kPurposes = 4;

struct Target {
  CUstream stream = nullptr;
  Purpose purpose = Purpose::kIssue;
  // Kernels that allow it may start before the previous one ends.
  bool overlap = true;
};

// How a ticket's runs are launched.
struct Manner {
  // Of scratch.
  uint32_t slot = 0;
  bool urgent = false;
  // Unless it is zero they have yield points, and should take about this long.
  Duration expected = {};
};

// A command with everything decided but its addresses. Thread-safe.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual uint64_t workspace_size() const { return 0; }

  // Does not wait, and may be captured. `workspace` is aligned to 256 bytes.
  virtual absl::Status Launch(std::span<const CUdeviceptr> operands, CUdeviceptr workspace,
                              const Target& target) const = 0;
};

}  // namespace shunter::cuda
