// The interface between a worker and its one device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/budget.h"
#include "backends/hal/kernel.h"
#include "backends/hal/memory.h"
#include "backends/hal/model.h"
#include "backends/hal/plan.h"
#include "backends/hal/semaphore.h"
#include "base/clock.h"

namespace shunter::hal {

struct Capabilities {
  // Lanes are hardware queues. Lanes 0 to compute_lanes - 1 take any operation; lane compute_lanes
  // is the copy lane, which takes no Run or Infer.
  uint32_t compute_lanes = 1;
  // Lanes after the copy lane, which take every Infer and nothing else. Their work can fail, so
  // none of it is chained, and a model has no more calls at once than its `instances`.
  uint32_t model_lanes = 0;
  // LoadModel can succeed.
  bool onnx = false;
  // Issued work can fail only by losing the whole device, so work may be issued behind unfinished
  // work that it depends on. If false, Issue is never given waits, and a failure spoils nothing
  // else on its lane.
  bool chains_work = false;
  // Kernels reach imported host memory at full speed, so it can be bound without a copy.
  bool shares_host_memory = false;
  // The device calls DeviceOptions::wake after work finishes. If false, the worker keeps polling.
  bool wakes = false;
  // Library calls besides gemm.
  bool convolution = false;
  bool attention = false;
  // The types of gemm besides f32.
  bool gemm_16_bit = true;
  bool gemm_f64 = true;
  // Its limits are tighter than the module format's, so CheckLimits is worth calling.
  bool has_limits = false;
  // It runs a plan's TileChains.
  bool chains_tiles = false;
  // It runs a Dispatch that has `counts`.
  bool dispatches_indirectly = false;
  // PrepareFlow can succeed.
  bool runs_flows = false;
  // How many of the compute lanes, the last ones, have the right of way: their work goes ahead of
  // the others' as far as the device can make it, and has scratch of its own if there is room.
  uint32_t urgent_lanes = 0;
  // Part of the device is for those lanes alone.
  bool reserves = false;
};

struct DeviceInfo {
  // "cpu", "cuda" or "vulkan".
  std::string target;
  std::string description;
  std::string uuid;
  std::string architecture;
  uint64_t memory_bytes = 0;
  int numa_node = -1;
  Capabilities capabilities;
  // A GPU emulated on the CPU.
  bool software = false;
  // For a Vulkan device, whose opaque fds mean something only to the same driver.
  std::string driver_uuid;
};

struct DeviceOptions {
  // Among the backend's devices, from 0.
  uint32_t index = 0;
  // For results that are slow to find and safe to lose. Empty means none. Other workers share it.
  std::filesystem::path cache_directory;
  // Run plans one command after another, with no graphs or overlap: the reference and debug mode.
  bool plain_replay = false;
  // The most bytes that may be in use at once for allocations, shared or not, weights and scratch.
  // Imported memory does not count. Zero means no limit but the device's own.
  uint64_t memory_budget = 0;
  // Cheap, and callable from any thread.
  std::function<void()> wake = [] {};
  // Whether to have Capabilities::urgent_lanes.
  bool urgent_lanes = false;
  // The percentage of a GPU's multiprocessors that only those lanes may use.
  uint32_t reserved_percent = 0;
};

// What a plan's indices refer to. Entries that the target's programs never name are null. They
// outlive the Executable.
struct Resources {
  std::vector<const Kernel*> kernels;
  std::vector<const Memory*> weights;
};

// A plan made ready for one device. It may be issued on several lanes at once, and again before an
// earlier issue has finished: scratch belongs to the device. Destroyed as Memory is.
class Executable {
 public:
  virtual ~Executable() = default;
};

struct Run {
  Executable* executable = nullptr;
  // One per Plan::Binding, with its size and alignment.
  std::vector<Span> bindings;
};

// Runs that follow each other by tests which the device makes itself.
//
// It starts at the stage in its State. It runs that stage, moves to the next, and goes on until it
// comes to a number that is no stage, a loop passes its cap, or kSlice has gone by. So the host can
// stop or pause the longest loop. The rule for what comes next:
//
//   no condition            next
//   the condition is 0      otherwise
//   not a loop's            next
//   else                    passes[loop] = (repeats ? passes[loop] : 0) + 1, and then next, unless
//                           that is over the cap: `capped` is set and `stage` stays
struct Flow {
  static constexpr uint32_t kMaxStages = 64;
  static constexpr uint32_t kMaxLoops = 32;
  static constexpr Duration kSlice = std::chrono::milliseconds(2);

  struct State {
    uint32_t stage = 0;
    uint32_t capped = 0;
    std::array<int64_t, kMaxLoops> passes = {};
  };

  struct Stage {
    // Its executable may be null.
    Run run;
    // 1, 2, 4 or 8 bytes at a multiple of their size, looked at after the run.
    std::optional<Span> condition;
    uint32_t next = 0;
    uint32_t otherwise = 0;
    std::optional<uint32_t> loop;
    bool repeats = false;
    int64_t cap = 0;
  };

  std::vector<Stage> stages;
  // A State in imported host memory, which the host sets before each issue and reads after it.
  Span state;
};

// Two spans of one size that do not overlap. Either may be imported host memory.
struct Transfer {
  Span from;
  Span to;
};

struct Clear {
  Span to;
  uint8_t byte = 0;
};

// Any span may be empty.
using Operation = std::variant<Run, Transfer, Clear, Infer>;

// One Issue call: the `sequence`th on its lane, from 1.
struct Ticket {
  uint32_t lane = 0;
  uint64_t sequence = 0;

  bool operator==(const Ticket&) const = default;
};

struct Completion {
  Ticket ticket;
  absl::Status status;
  // When the device started and ended it, on the host's clock. Unset unless TimeWork was on at its
  // issue and the device can tell.
  std::optional<std::pair<Time, Time>> times;
};

// Issue and Poll belong to the scheduler thread and must be quick. The other calls may be slow;
// they come from other threads, several at once, and while work is running. Everything that a
// device made is destroyed before it is.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Zeroed. `size` may be 0. RESOURCE_EXHAUSTED if it does not fit.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(uint64_t size) = 0;

  // As Allocate, but slower, and other processes can map it.
  virtual absl::StatusOr<SharedMemory> AllocateShared(uint64_t size) = 0;

  // Memory that another process has on this device; the result has no fd of its own. Host memory
  // goes through ImportHost.
  virtual absl::StatusOr<SharedMemory> ImportFd(FdKind /*kind*/, int /*fd*/, uint64_t /*size*/) {
    return absl::InvalidArgumentError("the fd is not a memfd, which is all that this device takes");
  }

  // The whole of a Vulkan allocation that the device's own driver has exported as an opaque fd.
  virtual absl::StatusOr<std::unique_ptr<Memory>> ImportVulkanFd(int /*fd*/, uint64_t /*size*/,
                                                                 uint32_t /*memory_type*/) {
    return absl::FailedPreconditionError("only a vulkan device takes Vulkan's memory");
  }

  // Imports a timeline semaphore of the device's own driver or, if `fd` is absent, exports a new
  // one that stands at 0. Quick enough for the scheduler thread.
  virtual absl::StatusOr<SharedSemaphore> ShareSemaphore(const UniqueFd& /*fd*/) {
    return absl::FailedPreconditionError("only a vulkan device shares semaphores");
  }

  // The first `size` bytes of what another process has named with cudaIpcGetMemHandle.
  virtual absl::StatusOr<std::unique_ptr<Memory>> ImportIpcHandle(std::string_view /*handle*/,
                                                                  uint64_t /*size*/) {
    return absl::InvalidArgumentError("only a cuda device takes CUDA's IPC handles");
  }

  // Makes host pages usable in operations, pinning them if that is faster. They outlive the
  // result.
  virtual absl::StatusOr<std::unique_ptr<Memory>> ImportHost(std::span<std::byte> bytes) = 0;

  // Read-only memory holding `bytes`, which are aligned, may be empty and outlive the result: a
  // device that shares host memory need not copy them.
  virtual absl::StatusOr<std::unique_ptr<Memory>> LoadWeight(std::span<const std::byte> bytes) = 0;

  // Loads the best form that this device can run. FAILED_PRECONDITION if there is none.
  virtual absl::StatusOr<std::unique_ptr<Kernel>> LoadKernel(const KernelSource& source) = 0;

  virtual absl::StatusOr<std::unique_ptr<Model>> LoadModel(const ModelSource& /*source*/) {
    return absl::FailedPreconditionError("this device runs no ONNX models");
  }

  // Fails if Prepare would refuse the plan for a limit of the device. It allocates nothing, and
  // looks at each command alone, so the plan may be an outline that could not run.
  virtual absl::Status CheckLimits(const Plan& /*plan*/, const Resources& /*resources*/) {
    return absl::OkStatus();
  }

  // Chooses algorithms, and refuses commands that the device cannot run.
  virtual absl::StatusOr<std::unique_ptr<Executable>> Prepare(Plan plan,
                                                              const Resources& resources) = 0;

  // The result is issued as a Run with no bindings, on any compute lane, one issue at a time. All
  // that the flow points to outlives its issues, and its executables outlive the result. It may
  // refuse any flow, which the host then steps through instead.
  virtual absl::StatusOr<std::unique_ptr<Executable>> PrepareFlow(const Flow& /*flow*/) {
    return absl::FailedPreconditionError("this device tests no conditions");
  }

  // Gives back the memory that it holds only for speed, waiting for issued work if it must. Every
  // Executable can still be issued, during this and after it.
  virtual void Trim() {}

  // Counts memory that something else allocates against the budget.
  virtual absl::StatusOr<Budget::Charge> Reserve(uint64_t /*bytes*/) { return Budget::Charge(); }

  // What counts against DeviceOptions::memory_budget now. Cheap.
  virtual uint64_t bytes_in_use() const { return 0; }

  // How runs have reached the card: by a graph as it stood, by one that was patched, or command by
  // command.
  struct ReplayCounts {
    uint64_t cached = 0;
    uint64_t patched = 0;
    uint64_t stepwise = 0;
  };
  // All zero on a device that has no graphs. Cheap, and for the scheduler thread.
  virtual ReplayCounts replay_counts() const { return {}; }

  // Whether work issued from now on gets Completion::times. For the scheduler thread.
  virtual void TimeWork(bool /*on*/) {}

  // Whether work issued from now on stops at its yield points while urgent lanes have work. If so,
  // this is how long each ticket should take, or zero if that is not known. For the scheduler
  // thread.
  virtual void YieldWork(std::optional<Duration> /*expected*/) {}

  // Runs `operations`, which may be none, in order, after the lane's earlier work and after
  // `waits`, which are issued tickets that Poll has not yet returned. The operations and all that
  // they point to stay valid until Poll returns the ticket. Every failure is reported through Poll.
  virtual Ticket Issue(uint32_t lane, std::span<const Ticket> waits,
                       std::span<const Operation> operations) = 0;

  // Appends the work that has ended since the last call, in order within each lane.
  virtual void Poll(std::vector<Completion>& completions) = 0;

  // Not OK once the device is lost for good; Poll then fails all issued work. Cheap.
  virtual absl::Status health() const = 0;
};

// What a worker's main needs from a backend.
struct Backend {
  const char* target;
  // The number of devices, at least 1, or why there are none.
  absl::StatusOr<uint32_t> (*count_devices)();
  // Called on the scheduler thread, which a backend may bind; later threads inherit that.
  absl::StatusOr<std::unique_ptr<Device>> (*open)(DeviceOptions options);
};

}  // namespace shunter::hal
