#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "absl/status/statusor.h"
#include "backends/hal/budget.h"
#include "backends/hal/memory.h"
#include "base/clock.h"

namespace shunter::hal {

// A device's scratch memory. One shared block always holds the largest run that has been prepared,
// and runs take turns in it. A lane whose runs overlap another's may get a block of its own.
//
// Any block may be replaced at any time, so a run keeps a reference to its own until it has ended.
// Thread-safe. It outlives its claims and those references.
class Scratch {
 public:
  using Block = std::shared_ptr<const Memory>;
  using Claim = std::shared_ptr<void>;
  // Makes a block for a slot. It may use the same bytes as that slot's earlier blocks.
  using Commit =
      std::function<absl::StatusOr<std::unique_ptr<Memory>>(uint32_t slot, uint64_t size)>;
  // Gives a block that no run holds another size, with no need of room for both. Its contents are
  // lost. After a failure it is as it was.
  using Recommit = std::function<absl::Status(Memory& block, uint64_t size)>;

  struct Limits {
    uint32_t lanes = 1;
    uint64_t device_bytes = UINT64_MAX;
    // A larger run always takes turns.
    uint64_t most_own_bytes = UINT64_MAX;
    // How long no lane gets a block after a Trim or a refusal, so that others can have the memory.
    Duration rest = std::chrono::seconds(1);
  };

  static constexpr uint32_t kSharedSlot = 0;
  static constexpr uint32_t SlotOf(uint32_t lane) { return lane + 1; }

  Scratch(const Limits& limits, const Budget& budget, Commit commit, Recommit recommit = nullptr)
      : limits_(limits),
        budget_(budget),
        commit_(std::move(commit)),
        recommit_(std::move(recommit)),
        blocks_(limits.lanes + 1) {}

  uint32_t lanes() const { return limits_.lanes; }

  // These are quick.
  Block shared() const;
  // Null unless the lane has a block of at least `size`.
  Block Own(uint32_t lane, uint64_t size) const;
  // Whether Provide is worth calling now.
  bool MayProvide(uint64_t size) const;

  // Keeps at least `size` in the shared block until the result is destroyed, which may be slow.
  absl::StatusOr<Claim> Reserve(uint64_t size);

  // Gives the lane a block of at least `size`, unless that is over half of the free memory.
  void Provide(uint32_t lane, uint64_t size);
  void Withdraw(uint32_t lane) { Replace(SlotOf(lane), nullptr); }

  // Frees all that the claims do not need, and waits for the runs that are still in it.
  void Trim();

 private:
  uint64_t SizeIn(uint32_t slot) const;
  uint64_t largest_claim() const { return claims_.empty() ? 0 : *claims_.rbegin(); }
  // Replaces the slot's block with one of at least `size`.
  absl::Status Resize(uint32_t slot, uint64_t size);
  // False if it cannot be done now. Runs that are about to start wait for it.
  bool ResizeSharedInPlace(uint64_t size);
  void Replace(uint32_t slot, std::unique_ptr<Memory> memory);
  // Cuts down each block that is larger than `most`.
  void Shrink(uint64_t most);
  void Rest();

  const Limits limits_;
  const Budget& budget_;
  const Commit commit_;
  const Recommit recommit_;

  // Held through slow changes, and taken first.
  std::mutex resizing_;
  std::multiset<uint64_t> claims_;

  mutable std::mutex mutex_;
  std::condition_variable freed_;
  Time rested_;
  // Those in `blocks_`, and those that only runs still hold.
  size_t alive_ = 0;
  // By slot. Last, since destroying one uses the members above.
  std::vector<Block> blocks_;
};

}  // namespace shunter::hal
