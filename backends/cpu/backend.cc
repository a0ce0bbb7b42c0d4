#include "backends/cpu/backend.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "backends/cpu/allocator.h"
#include "backends/cpu/executable.h"
#include "backends/cpu/kernel_loader.h"
#include "backends/cpu/lane.h"
#include "backends/cpu/model.h"
#include "backends/cpu/node.h"
#include "backends/cpu/system_limits.h"
#include "backends/cpu/thread_pool.h"
#include "base/log/log.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

// Every lane can fill the node by itself, so a few are enough to keep short work from queueing
// behind long work.
uint32_t CountComputeLanes(size_t threads) { return std::clamp<size_t>(threads / 2, 2, 8); }

ThreadPool::Placement PlaceHelpers(const Node& node, size_t threads) {
  // Under a quota the cores are shared with others, who would all pick the same few.
  if (threads < node.cores()) return {.pin = [&node](size_t) { node.BindThread(); }};
  return {.pin = [&node](size_t core) { node.PinThread(core); },
          .shares_core = [&node](size_t core) { return node.RunningOn(core); }};
}

class Device final : public hal::Device {
 public:
  Device(hal::DeviceOptions options, Node node, size_t threads, const std::string& part)
      : options_(std::move(options)),
        node_(std::move(node)),
        ordinary_lanes_(CountComputeLanes(threads)),
        urgent_lanes_(options_.urgent_lanes ? ordinary_lanes_ : 0),
        budget_(options_.memory_budget),
        allocator_(node_, budget_),
        scratch_(
            {.lanes = ordinary_lanes_ + urgent_lanes_ + 1, .device_bytes = allocator_.capacity()},
            budget_, [this](uint32_t /*slot*/, uint64_t size) { return Allocate(size); },
            [this](hal::Memory& block, uint64_t size) {
              return allocator_.Reallocate(static_cast<HostMemory&>(block), size);
            }),
        pool_(threads, PlaceHelpers(node_, threads)) {
    info_ = {.target = "cpu",
             .description =
                 absl::StrCat(node_.processor(), ", ", threads, threads == 1 ? " core" : " cores"),
             .uuid = absl::StrCat("cpu-node-", node_.number(), part),
             .architecture = NameOf(level_),
             .memory_bytes = allocator_.capacity(),
             .numa_node = node_.number(),
             .capabilities = {.compute_lanes = ordinary_lanes_ + urgent_lanes_,
                              .onnx = true,
                              .shares_host_memory = true,
                              .wakes = true,
                              .chains_tiles = !options_.plain_replay,
                              .dispatches_indirectly = true,
                              .urgent_lanes = urgent_lanes_}};
    for (uint32_t index = 0; index <= info_.capabilities.compute_lanes; ++index) {
      Lane::Kind kind = index < ordinary_lanes_ ? Lane::Kind::kOrdinary : Lane::Kind::kUrgent;
      if (index == info_.capabilities.compute_lanes) kind = Lane::Kind::kCopy;
      lanes_.emplace_back(index, kind,
                          Lane::Shared{options_, node_, scratch_, scratch_turn_, pool_, way_});
    }
  }

  const hal::DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<hal::Memory>> Allocate(uint64_t size) override {
    return allocator_.Allocate(size);
  }

  absl::StatusOr<hal::SharedMemory> AllocateShared(uint64_t size) override {
    return allocator_.AllocateShared(size);
  }

  absl::StatusOr<std::unique_ptr<hal::Memory>> ImportHost(std::span<std::byte> bytes) override {
    RETURN_IF_ERROR(allocator_.Adopt(bytes));
    return std::make_unique<HostMemory>(bytes);
  }

  absl::StatusOr<std::unique_ptr<hal::Memory>> LoadWeight(
      std::span<const std::byte> bytes) override {
    // The file's cached pages are on whichever node first read them.
    if (!node_.alone()) {
      ASSIGN_OR_RETURN(std::unique_ptr<HostMemory> copy, allocator_.Allocate(bytes.size()));
      std::ranges::copy(bytes, copy->data());
      return copy;
    }
    ASSIGN_OR_RETURN(hal::Budget::Charge charge, budget_.Take(bytes.size()));
    // No plan writes to a weight.
    return std::make_unique<HostMemory>(
        std::span(const_cast<std::byte*>(bytes.data()), bytes.size()), std::move(charge));
  }

  absl::StatusOr<std::unique_ptr<hal::Kernel>> LoadKernel(
      const hal::KernelSource& source) override {
    return loader_.Load(source);
  }

  absl::StatusOr<std::unique_ptr<hal::Model>> LoadModel(const hal::ModelSource& source) override {
    std::unique_lock lock(runtime_mutex_);
    if (!runtime_) {
      ASSIGN_OR_RETURN(runtime_, onnx::Runtime::Open(pool_.width()));
    }
    lock.unlock();
    // Each call brings its lane's thread, and threads that share a core spin against each other.
    const size_t calls = std::min<size_t>({source.instances, ordinary_lanes_, pool_.width()});
    const size_t own_threads = calls > 1 ? pool_.width() - calls + 1 : 0;
    const auto locate = [](const hal::Span& span) { return onnx::Site::Address{AddressOf(span)}; };
    ASSIGN_OR_RETURN(auto session, onnx::Session::Create(*runtime_, source, {locate, own_threads}));
    return std::make_unique<Model>(std::move(session));
  }

  absl::StatusOr<std::unique_ptr<hal::Executable>> Prepare(
      hal::Plan plan, const hal::Resources& resources) override {
    if (plan.scratch_size > allocator_.capacity()) {
      return absl::ResourceExhaustedError(absl::StrCat(
          plan.label, " needs ", FormatBytes(plan.scratch_size), " of scratch; NUMA node ",
          node_.number(), " has ", FormatBytes(allocator_.capacity())));
    }
    return Executable::Create(std::move(plan), resources, level_, pool_, scratch_);
  }

  void Trim() override { scratch_.Trim(); }
  absl::StatusOr<hal::Budget::Charge> Reserve(uint64_t bytes) override {
    return budget_.Take(bytes);
  }
  uint64_t bytes_in_use() const override { return budget_.used(); }
  void TimeWork(bool on) override { timing_ = on; }
  void YieldWork(std::optional<Duration> expected) override { yielding_ = expected.has_value(); }

  hal::Ticket Issue(uint32_t lane, std::span<const hal::Ticket> /*waits*/,
                    std::span<const hal::Operation> operations) override {
    return lanes_[lane].Issue(operations, timing_, yielding_);
  }

  void Poll(std::vector<hal::Completion>& completions) override {
    for (Lane& lane : lanes_) lane.Poll(completions);
  }

  absl::Status health() const override { return absl::OkStatus(); }

 private:
  const hal::DeviceOptions options_;
  const Node node_;
  const uint32_t ordinary_lanes_;
  const uint32_t urgent_lanes_;
  const Level level_ = HostLevel();
  hal::DeviceInfo info_;
  hal::Budget budget_;
  Allocator allocator_;
  hal::Scratch scratch_;
  std::mutex scratch_turn_;
  RightOfWay way_;
  bool timing_ = false;
  bool yielding_ = false;
  KernelLoader loader_{level_};
  ThreadPool pool_;
  std::mutex runtime_mutex_;
  // Opened for the first ONNX model.
  std::unique_ptr<onnx::Runtime> runtime_;
  std::deque<Lane> lanes_;
};

absl::StatusOr<uint32_t> CountDevices() {
  ASSIGN_OR_RETURN(const std::vector<Node> nodes, Node::FindAll());
  return nodes.size();
}

void WarnOfRefusal(const Node& node, const absl::Status& status) {
  if (status.ok()) return;
  log::Warning(absl::StrCat("cannot bind to NUMA node ", node.number(), " (", status.message(),
                            "), so some memory may be on a farther one; a container needs "
                            "CAP_SYS_NICE for this"));
}

// Threads that start later inherit the binding.
void SettleOn(const Node& node) {
  node.BindAllThreads();
  if (node.alone()) return;
  const absl::StatusOr<Mapping> page = Mapping::Anonymous(1);
  if (page.ok()) WarnOfRefusal(node, node.BindMemory(page->bytes()));
}

absl::StatusOr<std::unique_ptr<hal::Device>> Open(hal::DeviceOptions options) {
  ASSIGN_OR_RETURN(const std::vector<Node> nodes, Node::FindAll());
  if (options.index >= nodes.size()) {
    return absl::NotFoundError(
        absl::StrCat("there is no cpu:", options.index, "; the last is cpu:", nodes.size() - 1));
  }
  const Node& node = nodes[options.index];
  SettleOn(node);
  size_t all_cores = 0;
  for (const Node& each : nodes) all_cores += each.cores();
  return std::make_unique<Device>(std::move(options), node,
                                  ShareOfQuota(ReadCpuQuota(), node.cores(), all_cores), "");
}

}  // namespace

hal::Backend GetBackend() { return {"cpu", &CountDevices, &Open}; }

absl::StatusOr<std::unique_ptr<hal::Device>> OpenCores(hal::DeviceOptions options, uint32_t first,
                                                       uint32_t last) {
  ASSIGN_OR_RETURN(const Node node, Node::FindCores(first, last));
  SettleOn(node);
  return std::make_unique<Device>(std::move(options), node,
                                  std::min<uint64_t>(node.cores(), ReadCpuQuota()),
                                  absl::StrCat("-cores-", first, "-", last));
}

void MoveToNode(int number) {
  if (number < 0) return;
  const absl::StatusOr<std::vector<Node>> nodes = Node::FindAll();
  if (!nodes.ok()) return;
  const auto node = std::ranges::find(*nodes, number, &Node::number);
  if (node != nodes->end() && !node->alone()) {
    node->BindAllThreads();
    WarnOfRefusal(*node, node->PreferMemory());
  }
}

}  // namespace shunter::cpu
