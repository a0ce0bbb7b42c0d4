#include "proto/ipc/load_board.h"

#include <algorithm>

#include "base/status.h"

namespace shunter::ipc {
namespace {

constexpr uint64_t kBoardBytes = kMaxDevices * sizeof(LoadSlot);

}  // namespace

size_t ChooseReplica(std::span<const Replica> replicas) {
  const auto cost = [](const Replica& one) { return std::pair(one.load, !one.has_data); };
  return std::ranges::min_element(replicas, {}, cost) - replicas.begin();
}

absl::StatusOr<UniqueFd> LoadBoard::CreateMemory() {
  return CreateSharedMemory("shunter-load", kBoardBytes);
}

absl::StatusOr<std::unique_ptr<LoadBoard>> LoadBoard::Open(int fd, Mapping::Access access) {
  ASSIGN_OR_RETURN(Mapping page, Mapping::Shared(fd, kBoardBytes, access));
  return std::make_unique<LoadBoard>(std::move(page));
}

LoadSlot& LoadBoard::slot(uint32_t number) const {
  return reinterpret_cast<LoadSlot*>(page_.bytes().data())[number];
}

uint32_t LoadBoard::LoadOf(uint32_t slot) const {
  // Not their sum, since the worker's figure soon includes the claims.
  return std::max(published(slot).load(), claims_[slot].load());
}

size_t LoadBoard::Choose(std::span<Replica> replicas, Claim& claim) {
  const std::lock_guard lock(choosing_);
  for (Replica& replica : replicas) replica.load = LoadOf(replica.slot);
  const size_t chosen = ChooseReplica(replicas);
  claim.reset(&claims_[replicas[chosen].slot]);
  ++*claim;
  return chosen;
}

}  // namespace shunter::ipc
