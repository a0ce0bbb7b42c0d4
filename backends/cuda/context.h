#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "backends/cuda/driver.h"
#include "backends/cuda/partition.h"

namespace shunter::cuda {

struct Card {
  CUdevice device = 0;
  std::string name;
  std::string uuid;
  // 90 for sm_90.
  int architecture = 0;
  // Those that any work may use, which grids are sized for.
  int multiprocessors = 0;
  // Per block.
  int shared_bytes = 0;
  int cache_bytes = 0;
  uint64_t memory_bytes = 0;
  int numa_node = -1;
  std::array<int, 3> max_grid = {};
  std::array<int, 3> max_block = {};
};

// A card's primary context, and whether it still works. Thread-safe.
class Context {
 public:
  // Binds the result to the calling thread. If the driver refuses to reserve that share of the
  // multiprocessors, it logs a warning and reserves none.
  static absl::StatusOr<std::unique_ptr<Context>> Open(uint32_t index,
                                                       uint32_t reserved_percent = 0);
  ~Context();

  // A thread calls this before it uses the driver.
  void Bind() const { Cu().cuCtxSetCurrent(context_); }

  CUcontext handle() const { return context_; }
  const Card& card() const { return card_; }

  bool reserves() const { return unreserved_ != nullptr; }
  // One whose kernels keep off the reserved multiprocessors. It goes before the context does.
  absl::StatusOr<Stream> CreateOrdinaryStream(Priority priority = Priority::kNormal) const {
    return unreserved_ ? unreserved_->CreateStream(priority) : CreateStream(priority);
  }

  bool lost() const { return lost_.load(std::memory_order_acquire); }
  absl::Status health() const { return lost() ? cause_ : absl::OkStatus(); }

  // The first cause is kept.
  void Lose(const absl::Status& cause);

  // Finds out, after a call has failed, whether a fault has spoiled the whole context.
  void Probe();

 private:
  Card card_;
  CUcontext context_ = nullptr;
  std::unique_ptr<Partition> unreserved_;
  // Never given work, so it reports only errors that stick.
  Stream idle_;
  std::once_flag losing_;
  absl::Status cause_;
  std::atomic<bool> lost_ = false;
};

}  // namespace shunter::cuda
