#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/cubin_cache.h"
#include "backends/cuda/kernel.h"
#include "base/data_type.h"

namespace shunter::cuda {

// The version of NVRTC, which this opens, or 0 if it is missing.
int NvrtcVersion();

// Compiles the kernels of kernels/cuda for the card as they are first needed. Thread-safe.
class Jit {
 public:
  using Macros = std::vector<std::pair<const char*, int>>;

  Jit(const Card& card, const std::filesystem::path& cache_directory)
      : card_(card), cache_(cache_directory) {}

  // The function `name` of `name`.cu, for elements of `type`. It lives as long as the Jit, so
  // macros must have few values. The caller sets the block and the shared memory.
  absl::StatusOr<Function> Get(const std::string& name, DataType type, const Macros& macros);

 private:
  struct Entry {
    std::mutex mutex;
    Module module;
    CUfunction function = nullptr;
  };

  absl::StatusOr<Module> Build(const std::string& file,
                               const std::vector<std::string>& options) const;

  const Card& card_;
  const CubinCache cache_;
  std::mutex mutex_;
  std::map<std::pair<std::string, std::vector<std::string>>, Entry> entries_;
};

}  // namespace shunter::cuda
