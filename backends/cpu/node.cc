#include "backends/cpu/node.h"

#include <hwloc.h>
#include <sched.h>

#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

std::shared_ptr<hwloc_bitmap_s> Intersection(hwloc_const_cpuset_t a, hwloc_const_cpuset_t b) {
  std::shared_ptr<hwloc_bitmap_s> result(hwloc_bitmap_alloc(), &hwloc_bitmap_free);
  hwloc_bitmap_and(result.get(), a, b);
  return result;
}

std::vector<hwloc_obj_t> ObjectsOf(hwloc_topology_t topology, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = hwloc_get_next_obj_by_type(topology, type, nullptr); object != nullptr;
       object = hwloc_get_next_obj_by_type(topology, type, object)) {
    objects.push_back(object);
  }
  return objects;
}

}  // namespace

absl::StatusOr<std::vector<Node>> Node::FindAll() {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) return SystemError("cannot start hwloc", errno);
  const std::shared_ptr<hwloc_topology> topology(raw, &hwloc_topology_destroy);
  if (hwloc_topology_load(raw) != 0) return SystemError("cannot read the CPU topology", errno);

  // The topology already leaves out what a cgroup forbids, but not what taskset does.
  const hwloc_const_cpuset_t allowed = hwloc_topology_get_allowed_cpuset(raw);
  CpuSet unclaimed = Intersection(allowed, allowed);
  if (hwloc_get_cpubind(raw, unclaimed.get(), HWLOC_CPUBIND_PROCESS) != 0) {
    unclaimed = Intersection(allowed, allowed);
  }
  std::vector<hwloc_obj_t> cores = ObjectsOf(raw, HWLOC_OBJ_CORE);
  if (cores.empty()) cores = ObjectsOf(raw, HWLOC_OBJ_PU);

  std::vector<Node> nodes;
  const auto claim = [&](hwloc_obj_t object, hwloc_const_cpuset_t cpus) {
    Node node;
    node.topology_ = topology;
    node.node_ = object;
    node.cpus_ = Intersection(cpus, unclaimed.get());
    for (const hwloc_obj* core : cores) {
      CpuSet threads = Intersection(core->cpuset, node.cpus_.get());
      if (hwloc_bitmap_iszero(threads.get()) == 0) node.cores_.push_back(std::move(threads));
    }
    // A node of memory alone repeats the cores of its neighbour, and must not be a second device.
    hwloc_bitmap_andnot(unclaimed.get(), unclaimed.get(), node.cpus_.get());
    if (!node.cores_.empty()) nodes.push_back(std::move(node));
  };
  const std::vector<hwloc_obj_t> objects = ObjectsOf(raw, HWLOC_OBJ_NUMANODE);
  for (hwloc_obj_t object : objects) claim(object, object->cpuset);
  // A cpuset may allow the cores of one node and only the memory of another.
  if (nodes.empty() && !objects.empty()) claim(objects.front(), allowed);
  if (nodes.empty()) return absl::FailedPreconditionError("hwloc found no core that may be used");
  return nodes;
}

absl::StatusOr<Node> Node::FindCores(uint32_t first, uint32_t last) {
  ASSIGN_OR_RETURN(std::vector<Node> nodes, FindAll());
  size_t start = 0;
  for (Node& node : nodes) {
    const size_t end = start + node.cores();
    if (first < end && last >= end && &node != &nodes.back()) {
      return absl::InvalidArgumentError(absl::StrCat("a device's cores must be on one NUMA node; ",
                                                     "node ", node.number(), " has cores ", start,
                                                     " to ", end - 1));
    }
    if (last < end) {
      node.cores_.resize(last - start + 1);
      node.cores_.erase(node.cores_.begin(),
                        node.cores_.begin() + static_cast<ptrdiff_t>(first - start));
      hwloc_bitmap_zero(node.cpus_.get());
      for (const CpuSet& core : node.cores_) {
        hwloc_bitmap_or(node.cpus_.get(), node.cpus_.get(), core.get());
      }
      return std::move(node);
    }
    start = end;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("there is no core ", last, "; this process may use cores 0 to ", start - 1));
}

bool Node::alone() const {
  return hwloc_bitmap_weight(hwloc_topology_get_complete_nodeset(topology_.get())) <= 1;
}

int Node::number() const { return static_cast<int>(node_->os_index); }

uint64_t Node::memory_bytes() const { return node_->attr->numanode.local_memory; }

std::string Node::processor() const {
  for (hwloc_obj_t object =
           hwloc_get_pu_obj_by_os_index(topology_.get(), hwloc_bitmap_first(cpus_.get()));
       object != nullptr; object = object->parent) {
    if (const char* model = hwloc_obj_get_info_by_name(object, "CPUModel")) {
      return std::string(absl::StripAsciiWhitespace(model));
    }
  }
  return "CPU";
}

void Node::BindThread() const {
  hwloc_set_cpubind(topology_.get(), cpus_.get(), HWLOC_CPUBIND_THREAD);
}

void Node::PinThread(size_t core) const {
  hwloc_set_cpubind(topology_.get(), cores_[core].get(), HWLOC_CPUBIND_THREAD);
}

void Node::BindAllThreads() const {
  hwloc_set_cpubind(topology_.get(), cpus_.get(), HWLOC_CPUBIND_PROCESS);
}

absl::Status Node::PreferMemory() const {
  if (hwloc_set_membind(topology_.get(), node_->nodeset, HWLOC_MEMBIND_BIND,
                        HWLOC_MEMBIND_BYNODESET | HWLOC_MEMBIND_THREAD) != 0) {
    return SystemError("set_mempolicy", errno);
  }
  return absl::OkStatus();
}

bool Node::RunningOn(size_t core) const {
  const int cpu = sched_getcpu();
  return cpu >= 0 && hwloc_bitmap_isset(cores_[core].get(), cpu) != 0;
}

absl::Status Node::BindMemory(std::span<std::byte> pages) const {
  const int result =
      hwloc_set_area_membind(topology_.get(), pages.data(), pages.size(), node_->nodeset,
                             HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
  return result == 0 ? absl::OkStatus() : SystemError("mbind", errno);
}

bool Node::HasMemoryPolicy(std::span<const std::byte> pages) const {
  const std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> nodes(hwloc_bitmap_alloc(),
                                                                            &hwloc_bitmap_free);
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  return hwloc_get_area_membind(topology_.get(), pages.data(), 1, nodes.get(), &policy,
                                HWLOC_MEMBIND_BYNODESET) == 0 &&
         policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH;
}

}  // namespace shunter::cpu
