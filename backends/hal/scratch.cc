#include "backends/hal/scratch.h"

#include <algorithm>
#include <bit>

#include "base/status.h"

namespace shunter::hal {
namespace {

// Up to an eighth more, so that a shape which creeps up does not replace the block at every step.
uint64_t WithSlack(uint64_t size) {
  const uint64_t unit = std::max(std::bit_floor(size) / 8, kAlignment);
  return std::max(size, (size + unit - 1) / unit * unit);
}

}  // namespace

Scratch::Block Scratch::shared() const {
  const std::lock_guard lock(mutex_);
  return blocks_[kSharedSlot];
}

Scratch::Block Scratch::Own(uint32_t lane, uint64_t size) const {
  const std::lock_guard lock(mutex_);
  const Block& block = blocks_[SlotOf(lane)];
  return block != nullptr && block->size() >= size ? block : nullptr;
}

bool Scratch::MayProvide(uint64_t size) const {
  const uint64_t all = std::min(budget_.limit(), limits_.device_bytes);
  const uint64_t free = all - std::min(all, budget_.used());
  if (size > std::min(limits_.most_own_bytes, free / 2)) return false;
  const std::lock_guard lock(mutex_);
  return Clock::now() >= rested_;
}

absl::StatusOr<Scratch::Claim> Scratch::Reserve(uint64_t size) {
  if (size == 0) return Claim();
  const std::lock_guard lock(resizing_);
  if (size > SizeIn(kSharedSlot)) RETURN_IF_ERROR(Resize(kSharedSlot, size));
  return Claim(nullptr, [this, claim = claims_.insert(size)](void*) {
    const std::lock_guard releasing(resizing_);
    claims_.erase(claim);
    Shrink(2 * WithSlack(largest_claim()));
  });
}

void Scratch::Provide(uint32_t lane, uint64_t size) {
  const std::lock_guard lock(resizing_);
  if (size > largest_claim() || size <= SizeIn(SlotOf(lane)) || !MayProvide(size)) return;
  if (!Resize(SlotOf(lane), size).ok()) Rest();
}

void Scratch::Trim() {
  const auto await_runs = [this] {
    std::unique_lock lock(mutex_);
    freed_.wait(lock,
                [this] { return alive_ + std::ranges::count(blocks_, nullptr) == blocks_.size(); });
  };
  {
    const std::lock_guard lock(resizing_);
    Rest();
    for (uint32_t lane = 0; lane < limits_.lanes; ++lane) Withdraw(lane);
  }
  // First, since a smaller shared block needs room beside the old one, or else no run in that.
  await_runs();
  {
    const std::lock_guard lock(resizing_);
    Shrink(WithSlack(largest_claim()));
  }
  await_runs();
  Rest();
}

uint64_t Scratch::SizeIn(uint32_t slot) const {
  const std::lock_guard lock(mutex_);
  return blocks_[slot] == nullptr ? 0 : blocks_[slot]->size();
}

absl::Status Scratch::Resize(uint32_t slot, uint64_t size) {
  absl::StatusOr<std::unique_ptr<Memory>> memory = commit_(slot, WithSlack(size));
  if (!memory.ok() && WithSlack(size) != size) memory = commit_(slot, size);
  if (!memory.ok() && slot == kSharedSlot && ResizeSharedInPlace(size)) return absl::OkStatus();
  RETURN_IF_ERROR(memory.status());
  Replace(slot, *std::move(memory));
  return absl::OkStatus();
}

bool Scratch::ResizeSharedInPlace(uint64_t size) {
  const std::lock_guard lock(mutex_);
  if (!recommit_ || blocks_[kSharedSlot].use_count() != 1) return false;
  // Taking a reference also orders this after the last run's release of its own.
  const std::shared_ptr<Memory> block = std::const_pointer_cast<Memory>(blocks_[kSharedSlot]);
  return recommit_(*block, size).ok();
}

void Scratch::Replace(uint32_t slot, std::unique_ptr<Memory> memory) {
  Block block;
  if (memory != nullptr) {
    block = Block(memory.release(), [this](const Memory* old) {
      std::default_delete<const Memory>()(old);
      const std::lock_guard lock(mutex_);
      --alive_;
      freed_.notify_all();
    });
  }
  // The old block is destroyed after this is released.
  const std::lock_guard lock(mutex_);
  if (block != nullptr) ++alive_;
  blocks_[slot].swap(block);
}

void Scratch::Shrink(uint64_t most) {
  for (uint32_t lane = 0; lane < limits_.lanes; ++lane) {
    if (SizeIn(SlotOf(lane)) > most) Withdraw(lane);
  }
  if (claims_.empty()) {
    Replace(kSharedSlot, nullptr);
  } else if (SizeIn(kSharedSlot) > most) {
    // The larger block still serves.
    Resize(kSharedSlot, largest_claim()).IgnoreError();
  }
}

void Scratch::Rest() {
  const std::lock_guard lock(mutex_);
  rested_ = Clock::now() + limits_.rest;
}

}  // namespace shunter::hal
