#include "server/worker/loans.h"

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "server/module/container.h"

namespace shunter::worker {
namespace {

// To a multiple of an eighth of the power of two below it, so that near sizes share blocks.
Loans::Need Rounded(Loans::Need need) {
  const uint64_t step = std::max(std::bit_floor(need.size) / 8, hal::kAlignment);
  return {module::RoundUp(std::max<uint64_t>(need.size, 1), step), need.on_host};
}

absl::StatusOr<std::unique_ptr<Loans::Block>> AllocateBlock(hal::Device& device, Loans::Need need) {
  auto block = std::make_unique<Loans::Block>();
  if (need.on_host) {
    ASSIGN_OR_RETURN(block->pages, Mapping::Anonymous(need.size));
    ASSIGN_OR_RETURN(block->memory, device.ImportHost(block->pages.bytes()));
  } else {
    ASSIGN_OR_RETURN(block->memory, device.Allocate(need.size));
  }
  return block;
}

}  // namespace

Loans::Loan Loans::Take(Need need) {
  const auto found = idle_.find(need);
  if (found == idle_.end()) return nullptr;
  std::shared_ptr<Block> block = std::move(found->second.back());
  found->second.pop_back();
  if (found->second.empty()) idle_.erase(found);
  idle_bytes_ -= need.size;
  --idle_blocks_;
  return Lend(need, std::move(block));
}

Loans::Lent Loans::Borrow(Need need, bool optional) {
  need = Rounded(need);
  Lent lent = std::make_shared<Eventual<const Block>>();
  if (Loan idle = Take(need)) {
    lent->Set(std::move(idle));
    return lent;
  }
  const uint64_t on_device = need.on_host ? 0 : need.size;
  using Made = absl::StatusOr<std::shared_ptr<Block>>;
  background_.Insist(
      Background::Kind::kMemory, optional ? Background::kOptional : on_device,
      [&device = device_, &background = background_, need]() -> Made {
        ASSIGN_OR_RETURN(auto block, AllocateBlock(device, need));
        return background.Share(std::move(block));
      },
      [this, need, lent](Made block) {
        if (!block.ok()) return lent->Set(block.status());
        (*block)->serial = ++last_serial_;
        lent->Set(Lend(need, *std::move(block)));
      });
  return lent;
}

Loans::Loan Loans::Lend(Need need, std::shared_ptr<Block> block) {
  const Block* const lent = block.get();
  return {lent, [this, need, block = std::move(block)](const Block*) mutable {
            Return(need, std::move(block));
          }};
}

void Loans::Return(Need need, std::shared_ptr<Block> block) {
  if (need.size > kMaxIdleBytes) return;
  // Sizes that are no longer asked for must not keep out those that are.
  if (idle_bytes_ + need.size > kMaxIdleBytes || idle_blocks_ == kMaxIdleBlocks) DropIdle();
  idle_[need].push_back(std::move(block));
  idle_bytes_ += need.size;
  ++idle_blocks_;
}

void Loans::DropIdle() {
  idle_.clear();
  idle_bytes_ = 0;
  idle_blocks_ = 0;
}

}  // namespace shunter::worker
