// Triton's shared memory: named parts of POSIX shared memory objects, and of clients' CUDA memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/control/copies.h"

namespace shunter::control {
struct Services;
}

namespace shunter::api::kserve {

struct Region {
  enum class Kind { kSystem, kCuda };

  Kind kind() const { return buffer ? Kind::kCuda : Kind::kSystem; }

  std::string name;
  // The object's name, or the IPC handle.
  std::string key;
  uint64_t offset = 0;
  uint64_t size = 0;
  // It is read and written, never mapped: its owner can shrink the object at any time, and touching
  // a mapping beyond the new end would kill the daemon.
  UniqueFd file;
  // Only the GPU's worker has the memory.
  std::shared_ptr<control::Buffer> buffer;
  int64_t device_id = 0;
};

// The part of a region that one tensor uses. It keeps the region open, registered or not.
struct RegionRange {
  // Both copy at once for a system region, and leave it to `later` for a CUDA one.
  absl::Status Read(char* to, control::Copies& later) const;
  // Fails if `bytes` is longer than the range.
  absl::Status Write(std::string_view bytes, control::Copies& later) const;

  // Nowhere, for a system region.
  control::Place place() const { return {region->buffer, offset, size}; }

  std::shared_ptr<const Region> region;
  // From the start of the region.
  uint64_t offset = 0;
  uint64_t size = 0;
};

// The regions that one tenant's clients share. Both kinds have one set of names. Thread-safe.
class Regions {
 public:
  Regions(bool allow_system, bool allow_cuda)
      : allow_system_(allow_system), allow_cuda_(allow_cuda) {}

  bool allows(Region::Kind kind) const {
    return kind == Region::Kind::kCuda ? allow_cuda_ : allow_system_;
  }

  absl::Status RegisterSystem(const std::string& name, const std::string& key, uint64_t offset,
                              uint64_t size);
  // `region` lacks its buffer. `done` is called once, perhaps before this returns.
  void RegisterCuda(Region region, const control::Services& services, const control::Done& done);
  // An empty name means all. An unknown one is not an error.
  void Unregister(Region::Kind kind, const std::string& name);
  // An empty name means all.
  absl::StatusOr<std::vector<std::shared_ptr<const Region>>> List(Region::Kind kind,
                                                                  const std::string& name) const;
  absl::StatusOr<RegionRange> Find(const std::string& name, uint64_t offset, uint64_t size) const;

 private:
  absl::StatusOr<std::shared_ptr<const Region>> Get(const std::string& name) const;
  absl::Status Add(Region region);

  const bool allow_system_;
  const bool allow_cuda_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const Region>> regions_;
};

}  // namespace shunter::api::kserve
