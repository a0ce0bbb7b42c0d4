#pragma once

#include <cstdint>
#include <memory>

#include "base/file.h"

namespace shunter::hal {

// Every allocation, weight and scratch buffer starts at a multiple of this.
inline constexpr uint64_t kAlignment = 256;

// Bytes that a device can reach. Only the device that made it can use it. Destroying it may be slow
// and is allowed on any thread, once no issued work uses it.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual uint64_t size() const = 0;
};

// What kind of fd stands for memory in another process.
enum class FdKind {
  kHost,
  kCuda,
  // For importing only: as kCuda, but it may be on any GPU that this one can reach.
  kCudaPeer,
  // An opaque fd of the device's Vulkan driver.
  kVulkan,
};

// Memory with an allocation to itself, which its fd keeps alive and exposes in full.
struct SharedMemory {
  std::unique_ptr<Memory> memory;
  FdKind kind = FdKind::kHost;
  // Absent if the memory is empty, or if the device cannot export it and only copies reach it.
  UniqueFd fd;
  uint64_t mapped_size = 0;
  // For kVulkan, the index of its type of memory.
  uint32_t memory_type = 0;
};

// Part of a Memory, already checked to lie within it.
struct Span {
  const Memory* memory = nullptr;
  uint64_t offset = 0;
  uint64_t size = 0;
};

}  // namespace shunter::hal
