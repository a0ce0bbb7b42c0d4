#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/kernel.h"
#include "base/data_type.h"

namespace shunter::cuda {

// The version of NVRTC, which this opens, or 0 if it is missing.
int NvrtcVersion();

// Compiles the kernels of kernels/cuda for the card as they are first needed. Thread-safe.
class Jit {
 public:
  using Macros = std::vector<std::pair<const char*, int>>;

  explicit Jit(const Card& card) : card_(card) {}

  // The function `name` of `name`.cu, for elements of `type`. It lives as long as the Jit, so
  // macros must have few values. The caller sets the block and the shared memory.
  absl::StatusOr<Function> Get(const std::string& name, DataType type, const Macros& macros);

 private:
  struct Entry {
    std::mutex mutex;
    Module module;
    CUfunction function = nullptr;
  };

  const Card& card_;
  std::mutex mutex_;
  std::map<std::pair<std::string, std::vector<std::string>>, Entry> entries_;
};

}  // namespace shunter::cuda
