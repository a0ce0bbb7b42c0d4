#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

struct hwloc_bitmap_s;
struct hwloc_obj;
struct hwloc_topology;

namespace shunter::cpu {

// A NUMA node or some of its cores, as far as this process may use it. Binding only affects speed,
// so a system that refuses it is no error. Thread-safe.
class Node {
 public:
  // The nodes that have a core which this process may run on; at least one.
  static absl::StatusOr<std::vector<Node>> FindAll();

  // Cores `first` to `last` of all those, counted from 0. They must be on one node.
  static absl::StatusOr<Node> FindCores(uint32_t first, uint32_t last);

  // Whether the machine has no other node, so that all memory is equally near.
  bool alone() const;
  // The operating system's number for it.
  int number() const;
  uint64_t memory_bytes() const;
  // The processor's model name.
  std::string processor() const;
  size_t cores() const { return cores_.size(); }

  // These move the calling thread.
  void BindThread() const;
  void PinThread(size_t core) const;

  void BindAllThreads() const;
  // Prefers this node for the pages that the calling thread and its later children first touch.
  absl::Status PreferMemory() const;

  // Whether the calling thread was on that core just now.
  bool RunningOn(size_t core) const;

  // Prefers this node for pages not yet touched. When it is full they go to another.
  absl::Status BindMemory(std::span<std::byte> pages) const;
  // Whether any process has said where the first of these pages belongs. False if Linux won't tell.
  bool HasMemoryPolicy(std::span<const std::byte> pages) const;

 private:
  using CpuSet = std::shared_ptr<hwloc_bitmap_s>;

  std::shared_ptr<hwloc_topology> topology_;
  hwloc_obj* node_ = nullptr;
  CpuSet cpus_;
  std::vector<CpuSet> cores_;
};

}  // namespace shunter::cpu
