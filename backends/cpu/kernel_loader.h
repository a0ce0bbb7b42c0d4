#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"
#include "kernels/abi.h"
#include "kernels/cpu/level.h"

namespace shunter::cpu {

// Every hal::Kernel of a CPU device.
struct LoadedKernel final : hal::Kernel {
  std::string name;
  shunter_kernel function = nullptr;
  // The dlopen handle. The last kernel from a file unloads it.
  std::shared_ptr<void> library;
};

// Loads shared objects from memory, each once however many kernels it holds. Thread-safe.
class KernelLoader {
 public:
  explicit KernelLoader(Level level) : level_(level) {}

  // Takes the form for the highest level that is not above the loader's.
  absl::StatusOr<std::unique_ptr<hal::Kernel>> Load(const hal::KernelSource& source);

 private:
  absl::StatusOr<std::shared_ptr<void>> Share(std::span<const std::byte> bytes);

  const Level level_;
  std::mutex mutex_;
  std::map<std::pair<const std::byte*, size_t>, std::weak_ptr<void>> libraries_;
};

}  // namespace shunter::cpu
