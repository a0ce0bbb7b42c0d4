#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"

namespace shunter::control {

class Buffer;
struct Link;

// The buffers of one device that outlive its workers, since the front has their fds. Thread-safe.
class Survivors {
 public:
  void Add(std::weak_ptr<Buffer> buffer);

  // Marks those that have these handles, or all if there is no list.
  void Suspect(const absl::flat_hash_set<uint64_t>* written, const absl::Status& cause);

  // Marks all that are in a Vulkan card's own memory.
  void SuspectVulkanMemory(const absl::Status& cause);

  // Gives them all to a new worker. Calls `done`, perhaps at once, when each is there or has
  // failed.
  void Restore(const Link& link, std::function<void()> done);

 private:
  std::vector<std::shared_ptr<Buffer>> List();

  std::mutex mutex_;
  std::vector<std::weak_ptr<Buffer>> buffers_;
  // How many were alive when the rest were last dropped.
  size_t kept_ = 0;
};

}  // namespace shunter::control
