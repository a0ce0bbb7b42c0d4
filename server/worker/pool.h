#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backends/hal/device.h"
#include "server/worker/background.h"
#include "server/worker/quotas.h"

namespace shunter::worker {

// The memory of pooled buffers: extents within slabs, which come and go with the need.
//
// Operations are checked against a Pooled, which is no memory of the device's. Bind points them at
// the extent just before they are issued, so an extent can move whenever no issued work has it. For
// the scheduler thread only; it outlives all that it gives out.
class Pool {
  struct Slab;

 public:
  // Of slabs that hold nothing.
  static constexpr uint64_t kMaxIdleBytes = uint64_t{256} << 20;

  struct Extent {
    Slab* slab = nullptr;
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  class Pooled final : public hal::Memory {
   public:
    explicit Pooled(uint64_t size) : size_(size) {}
    uint64_t size() const override { return size_; }

    // Null while it has no memory. The memory goes back once issued work has let go of it too.
    std::shared_ptr<const Extent> extent;
    // Why its last allocation failed, if it did.
    absl::Status failure;
    // Whose quota its memory counts against, if anybody's.
    Account* account = nullptr;
    hal::Budget::Charge charge;

   private:
    const uint64_t size_;
  };

  // Keeps extents where they are.
  using Pins = std::shared_ptr<void>;

  // `capacity` is what the device can hold in all.
  Pool(hal::Device& device, Background& background, uint64_t capacity);

  // None of these three may be called while the pool is frozen. An extent has arbitrary contents,
  // and is null if no slab has room.
  std::shared_ptr<const Extent> Carve(uint64_t size);
  // Adds a slab with room for that, or waits for one that is on its way. Others may take the room.
  Outcome Grow(uint64_t size);
  absl::StatusOr<Pins> Bind(std::span<hal::Operation> operations);

  // Null unless the pool is frozen, and then set when it thaws.
  const Outcome& frozen() const { return frozen_; }
  void Freeze() { frozen_ = std::make_shared<Eventual<void>>(); }
  void Thaw();
  bool pinned() const { return pins_ > 0; }
  // Packs the extents into the first slabs. The pool is frozen and not pinned, and stays frozen
  // until the resulting copies have run, in order.
  std::vector<hal::Operation> Compact();
  void DropIdle();
  // In slabs.
  uint64_t bytes() const;
  // In extents.
  uint64_t used() const;
  // Roughly what compaction would give back.
  uint64_t spare() const;

 private:
  struct Slab {
    std::shared_ptr<hal::Memory> memory;
    // By offset.
    std::map<uint64_t, Extent*> extents;
    uint64_t used = 0;

    uint64_t end() const;
    void Insert(Extent& extent, uint64_t offset);
    void Remove(const Extent& extent);
  };

  bool Suits(const Slab& slab, uint64_t size) const;
  void Release(const Extent& extent);
  void LimitIdle();

  hal::Device& device_;
  Background& background_;
  const uint64_t slab_bytes_;
  std::list<Slab> slabs_;
  size_t pins_ = 0;
  Outcome frozen_;
  // While a slab of the usual size is on its way.
  Outcome growing_;
};

}  // namespace shunter::worker
