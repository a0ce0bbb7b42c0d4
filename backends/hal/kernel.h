#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shunter::hal {

// One form of a kernel. The fields mean what they do in the module format.
struct KernelCode {
  enum class Format { kElf, kCubin, kPtx };

  Format format = Format::kElf;
  std::string architecture;
  // Outlives the Kernel. Kernels from one file have the same address. PTX has no closing NUL.
  std::span<const std::byte> bytes;
  std::string symbol;
  std::array<uint32_t, 3> block = {1, 1, 1};
  uint32_t shared_bytes = 0;
  std::array<uint32_t, 3> cluster = {1, 1, 1};
  bool cooperative = false;
  bool programmatic_launch = false;
};

// A kernel's forms for one target.
struct KernelSource {
  std::string name;
  std::vector<KernelCode> code;
};

// A loaded kernel. Destroyed as Memory is, after the Executables that use it.
class Kernel {
 public:
  virtual ~Kernel() = default;
};

}  // namespace shunter::hal
