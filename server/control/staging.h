#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/control/worker.h"

namespace shunter::control {

// Host memory that the front and one worker both map, and that the worker has pinned. A gRPC
// payload is copied into it once. Blocks are reused, since making one takes milliseconds.
// Thread-safe.
class Staging : public std::enable_shared_from_this<Staging> {
 public:
  // The worker knows it as a buffer.
  struct Block {
    std::byte* data() const { return mapping.bytes().data(); }
    uint64_t size() const { return mapping.bytes().size(); }

    uint64_t handle = 0;
    Mapping mapping;
  };
  // Goes back to the pool when the last copy is dropped, which must be after the work that uses it.
  using Lease = std::shared_ptr<const Block>;
  using Granted = std::function<void(absl::StatusOr<Lease>)>;

  explicit Staging(std::shared_ptr<Worker> worker) : worker_(std::move(worker)) {}

  // Calls `granted`, perhaps at once, with a block of at least `size` bytes of arbitrary contents.
  void Acquire(uint64_t size, const Granted& granted);

  // In use and idle.
  uint64_t bytes() const;

 private:
  absl::Status Create(uint64_t size, const Granted& granted);
  Lease Lend(std::shared_ptr<Block> block);
  void TakeBack(std::shared_ptr<Block> block);
  void Unreserve(uint64_t size);

  const std::shared_ptr<Worker> worker_;
  mutable std::mutex mutex_;
  // The most recently used last.
  std::deque<std::shared_ptr<Block>> idle_;
  uint64_t idle_bytes_ = 0;
  uint64_t lent_bytes_ = 0;
};

}  // namespace shunter::control
