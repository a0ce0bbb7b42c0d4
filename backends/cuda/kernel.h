// Loading and launching kernels: those of modules, and the backend's own.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/operator.h"
#include "backends/hal/kernel.h"

namespace shunter::cuda {

using Extent = std::array<uint32_t, 3>;

// A function, with all of a launch but the grid and the arguments.
struct Function {
  CUfunction handle = nullptr;
  Extent block = {1, 1, 1};
  Extent cluster = {1, 1, 1};
  uint32_t shared_bytes = 0;
  bool cooperative = false;
  bool programmatic = false;

  absl::Status Launch(const Extent& grid, void** arguments, const Target& target) const;

  template <typename... Arguments>
  absl::Status Call(const Extent& grid, const Target& target, const Arguments&... values) const {
    std::array<void*, sizeof...(values)> arguments = {const_cast<Arguments*>(&values)...};
    return Launch(grid, arguments.data(), target);
  }
};

// `image` is a cubin, or PTX that ends in a NUL.
absl::StatusOr<Module> LoadModule(const void* image);

// Finds a function and lets it use all of the card's shared memory.
absl::StatusOr<CUfunction> FindFunction(const Card& card, CUmodule module,
                                        const std::string& symbol);

class Kernel final : public hal::Kernel {
 public:
  explicit Kernel(const Context& context) : context_(context) {}
  ~Kernel() override { context_.Bind(); }

  const std::string& name() const { return name_; }
  const Function& function() const { return function_; }
  const std::vector<size_t>& parameter_sizes() const { return parameter_sizes_; }

  // A launch that the driver refuses costs the whole device, so grids are checked beforehand.
  absl::Status CheckGrid(const Extent& grid) const;

 private:
  friend class KernelLoader;

  absl::Status CheckBlock() const;
  absl::Status SettleCluster();
  absl::Status CountResidentBlocks();
  absl::Status Rehearse() const;

  const Context& context_;
  std::string name_;
  std::shared_ptr<CUmod_st> module_;
  Function function_;
  std::vector<size_t> parameter_sizes_;
  // How many blocks the card holds at once.
  uint64_t resident_blocks_ = 0;
};

// Loads each file once for all of its kernels. Thread-safe.
class KernelLoader {
 public:
  explicit KernelLoader(const Context& context) : context_(context) {}

  absl::StatusOr<std::unique_ptr<Kernel>> Load(const hal::KernelSource& source);

 private:
  absl::StatusOr<std::unique_ptr<Kernel>> LoadForm(const hal::KernelCode& code);
  absl::StatusOr<std::shared_ptr<CUmod_st>> ModuleOf(const hal::KernelCode& code);

  const Context& context_;
  std::mutex mutex_;
  std::map<std::pair<const void*, size_t>, std::weak_ptr<CUmod_st>> modules_;
};

}  // namespace shunter::cuda
