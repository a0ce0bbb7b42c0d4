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
  need = Rounded(need);
  const auto found = idle_.find(need);
  if (found == idle_.end()) return nullptr;
  std::shared_ptr<Block> block = std::move(found->second.back());
  found->second.pop_back();
  if (found->second.empty()) idle_.erase(found);
  idle_bytes_ -= need.size;
  --idle_blocks_;
  return Lend(need, std::move(block));
}

void Loans::Make(Need need, Lent lent) {
  need = Rounded(need);
  using Made = absl::StatusOr<std::shared_ptr<Block>>;
  background_.Run(
      Background::Kind::kMemory,
      [&device = device_, &background = background_, need]() -> Made {
        ASSIGN_OR_RETURN(auto block, AllocateBlock(device, need));
        return background.Share(std::move(block));
      },
      [this, need, lent = std::move(lent)](Made block) mutable {
        if (block.ok()) return lent(Lend(need, *std::move(block)));
        if (!absl::IsResourceExhausted(block.status()) || idle_.empty())
          return lent(block.status());
        DropIdle();
        Make(need, std::move(lent));
      });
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
