#include "proto/ipc/tally.h"

#include <algorithm>

#include "base/status.h"

namespace shunter::ipc {
namespace {

uint64_t TallyBytes(size_t tenants) {
  return sizeof(DeviceTally) + std::max<size_t>(tenants, 1) * sizeof(TenantTally);
}

// In BusyClock's word, whose sums wrap around.
uint64_t Doubled(Time time) { return 2 * static_cast<uint64_t>(time.time_since_epoch().count()); }

}  // namespace

bool TenantTally::used() const {
  return unfinished.get() != 0 || memory_bytes.get() != 0 ||
         std::ranges::any_of(finished, &Count::get);
}

void BusyClock::Set(bool busy, Time now) {
  const uint64_t word = word_.get();
  if (busy == (word % 2 == 1)) return;
  word_.Set(busy ? word - Doubled(now) + 1 : word + Doubled(now) - 1);
}

Duration BusyClock::Read(Time now) const {
  const uint64_t word = word_.get();
  return Duration(static_cast<int64_t>(word % 2 == 1 ? word - 1 + Doubled(now) : word) / 2);
}

absl::StatusOr<UniqueFd> Tally::CreateMemory(size_t tenants) {
  return CreateSharedMemory("shunter-tally", TallyBytes(tenants));
}

absl::StatusOr<Tally> Tally::Open(int fd, size_t tenants) {
  ASSIGN_OR_RETURN(Mapping memory,
                   Mapping::Shared(fd, TallyBytes(tenants), Mapping::Access::kReadWrite));
  return Tally(std::move(memory));
}

std::span<TenantTally> Tally::tenants() const {
  const std::span<std::byte> rest = memory_.bytes().subspan(sizeof(DeviceTally));
  return {reinterpret_cast<TenantTally*>(rest.data()), rest.size() / sizeof(TenantTally)};
}

void Tally::Settle(Time now) const {
  DeviceTally& all = device();
  all.busy.Set(false, now);
  for (Count* held : {&all.queued, &all.memory_bytes, &all.pool_bytes, &all.pool_used_bytes}) {
    held->Set(0);
  }
  for (ModuleTally& module : all.modules) module.key.Set(0);
  for (TenantTally& tenant : tenants()) {
    tenant.finished[static_cast<size_t>(absl::StatusCode::kUnavailable)].Add(
        tenant.unfinished.get());
    for (Count* held : {&tenant.unfinished, &tenant.running, &tenant.memory_bytes}) held->Set(0);
  }
}

}  // namespace shunter::ipc
