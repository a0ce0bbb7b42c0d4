// Triton's system shared memory: named parts of POSIX shared memory objects.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace shunter::api::kserve {

// It is read and written, never mapped: its owner can shrink the object at any time, and touching
// a mapping beyond the new end would kill the daemon.
struct Region {
  std::string name;
  std::string key;
  uint64_t offset = 0;
  uint64_t size = 0;
  UniqueFd file;
};

// The part of a region that one tensor uses. It keeps the region open, registered or not.
struct RegionRange {
  // Fills all of `bytes`, which is no longer than the range.
  absl::Status Read(std::span<char> bytes) const;
  // Fails if `bytes` is longer than the range.
  absl::Status Write(std::string_view bytes) const;

  std::shared_ptr<const Region> region;
  // From the start of the region.
  uint64_t offset = 0;
  uint64_t size = 0;
};

// The registered regions, which all clients share. Thread-safe.
class Regions {
 public:
  explicit Regions(bool allowed) : allowed_(allowed) {}

  bool allowed() const { return allowed_; }

  absl::Status Register(const std::string& name, const std::string& key, uint64_t offset,
                        uint64_t size);
  // An empty name means all. An unknown one is not an error.
  void Unregister(const std::string& name);
  // An empty name means all.
  absl::StatusOr<std::vector<std::shared_ptr<const Region>>> List(const std::string& name) const;
  absl::StatusOr<RegionRange> Find(const std::string& name, uint64_t offset, uint64_t size) const;

 private:
  absl::StatusOr<std::shared_ptr<const Region>> Get(const std::string& name) const;

  const bool allowed_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Region>> regions_;
};

}  // namespace shunter::api::kserve
