// The plain values that Shunter's C++ client takes and returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace shunter::client {

// Elements are little-endian. A bool is one byte holding 0 or 1.
enum class DataType : int32_t {
  kUnspecified = 0,
  kBool = 1,
  kI8 = 2,
  kI16 = 3,
  kI32 = 4,
  kI64 = 5,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kU64 = 9,
  kF16 = 10,
  kBf16 = 11,
  kF32 = 12,
  kF64 = 13,
  // For ONNX models, through Invoke. Each element is a 32-bit length and then that many bytes.
  kString = 14,
};

// A dense, row-major tensor in the caller's memory.
struct TensorView {
  std::string name;
  DataType type = DataType::kUnspecified;
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
};

// A dense, row-major tensor that owns its bytes.
struct Tensor {
  std::string name;
  DataType type = DataType::kUnspecified;
  std::vector<int64_t> shape;
  std::string data;
};

// A dense, row-major tensor that a program lends to a callback.
template <typename Byte>
struct HostTensor {
  DataType type = DataType::kUnspecified;
  std::vector<int64_t> shape;
  std::span<Byte> data;
};

// A callback's arguments. Their data is good until it returns, and is then reused.
struct HostCall {
  std::vector<HostTensor<const std::byte>> read;
  // They hold the program's values, and the program takes back what they hold at the return.
  std::vector<HostTensor<std::byte>> write;
  // A copy of this keeps the data's addresses mapped.
  std::shared_ptr<const void> memory;
};

// Slow ways to run a queue's calls, which find faults. See docs/debugging.md.
enum class DebugMode : int32_t {
  kNone = 0,
  // Each command ends before the next starts, so that a failure names its command.
  kSynchronous = 1,
  // Likewise, and a command fails if it writes a NaN.
  kNans = 2,
};

// Where a call would run, and its outputs without their data. States are left out, and an output
// that has a length has all its rows.
struct Resolution {
  // Two places in `outputs`: the second, an integer, says how many rows of the first hold results.
  struct Length {
    size_t rows = 0;
    size_t count = 0;
  };

  std::string device;
  std::vector<Tensor> outputs;
  std::vector<Length> lengths;
};

// A stream in the primary context of one of this process's GPUs.
struct CudaStream {
  // A cudaStream_t or a CUstream.
  void* handle = nullptr;
  // As cudaSetDevice numbers them.
  int device = 0;
};

struct MappedMemory {
  std::span<std::byte> bytes;
  // The GPU whose memory it is, as cudaSetDevice numbers them; -1 for host memory.
  int cuda_device = -1;
};

struct ExportedMemory {
  // A memfd, one for cuMemImportFromShareableHandle, or Vulkan's opaque fd.
  int fd = -1;
  // How much to map, which can be more than the buffer's size.
  uint64_t size = 0;
  // Empty for a memfd.
  std::string gpu_uuid;
  // Empty unless it is Vulkan's. The driver's UUID is written as the GPU's is.
  std::string vulkan_driver_uuid;
  uint32_t vulkan_memory_type = 0;
};

struct Device {
  // What other calls name it by, such as "cpu:0" or "cuda:1".
  std::string name;
  // The module target that it runs: "cpu", "cuda" or "vulkan".
  std::string target;
  std::string description;
  std::string uuid;
  std::string architecture;
  uint64_t memory_bytes = 0;
  // -1 if unknown.
  int32_t numa_node = -1;
  // False while its worker is being replaced.
  bool ready = false;
  int32_t worker_pid = 0;
};

struct DeviceList {
  std::vector<Device> devices;
  // For each target that the daemon looked for and did not find, the reason.
  std::map<std::string, std::string> missing;
};

// A size that each call chooses, from `min` to `max` inclusive.
struct Dimension {
  std::string name;
  int64_t min = 0;
  int64_t max = 0;
};

struct Parameter {
  std::string name;
  DataType type = DataType::kUnspecified;
  // One expression over the dimensions per axis, such as "batch" or "768".
  std::vector<std::string> shape;
  // A binding's offset must be a multiple of this.
  uint32_t alignment = 0;
  // For an output: the call also reads it, and a Sequence keeps it from one call to the next.
  bool state = false;
  // For an output: the name of another, which says how many of its rows hold results. Or empty.
  std::string length;
};

struct Signature {
  std::string name;
  std::vector<Dimension> dimensions;
  std::vector<Parameter> inputs;
  std::vector<Parameter> outputs;
};

struct ModuleInfo {
  // The file's checksum.
  std::string id;
  // The name in its manifest.
  std::string label;
  // The names that it is published under.
  std::vector<std::string> names;
  uint64_t size_bytes = 0;
  std::vector<std::string> targets;
  std::vector<Signature> entry_points;
  // The devices that hold it now.
  std::vector<std::string> devices;
  // The devices that refuse it for now, since it has killed their workers.
  std::vector<std::string> quarantined;
};

}  // namespace shunter::client
