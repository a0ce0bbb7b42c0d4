#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shunter::hal {

// What a SPIR-V entry point asks of a device. The code is valid, and its dispatches match it.
struct SpirvInterface {
  struct Capability {
    // As the SPIR-V specification numbers and names it.
    uint32_t number = 0;
    std::string name;
  };

  std::vector<Capability> capabilities;
  std::vector<std::string> extensions;
  std::array<uint32_t, 3> workgroup = {1, 1, 1};
  uint64_t shared_bytes = 0;
  // It uses at most this many of a dispatch's first buffers.
  uint32_t buffers = 0;
  // Zero if it reads none of a dispatch's numbers.
  uint32_t push_constant_bytes = 0;
};

// One form of a kernel. The fields mean what they do in the module format.
struct KernelCode {
  enum class Format { kElf, kCubin, kPtx, kSpirv };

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
  SpirvInterface spirv;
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
