// What a worker counts, in memory that the front reads at each scrape. So work that comes by a
// client's ring is measured with no message and no lock.
//
// The memory is a DeviceTally, and then a TenantTally for each tenant. It is a device's, and
// outlasts its workers. The present worker's scheduler thread is its only writer; between workers,
// the front is. A module's code can write here too, so the front takes nothing but numbers from it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"

namespace shunter::ipc {

// With one writer, a sum needs no locked instruction.
class Count {
 public:
  uint64_t get() const { return value_.load(std::memory_order_relaxed); }
  void Set(uint64_t value) { value_.store(value, std::memory_order_relaxed); }
  void Add(uint64_t more = 1) { Set(get() + more); }
  void Drop() { Set(get() - 1); }

 private:
  std::atomic<uint64_t> value_;
};

// Each bucket has the values above the last bound and up to its own. The last has no bound.
template <const auto& Bounds>
struct Histogram {
  void Observe(uint64_t value) {
    size_t bucket = 0;
    while (bucket < Bounds.size() && value > Bounds[bucket]) ++bucket;
    buckets[bucket].Add();
    sum.Add(value);
  }

  Count sum;
  std::array<Count, Bounds.size() + 1> buckets;
};

// In nanoseconds, as are all times here.
inline constexpr auto kTimeBounds =
    std::to_array<uint64_t>({5'000, 25'000, 100'000, 250'000, 500'000, 1'000'000, 2'500'000,
                             5'000'000, 10'000'000, 25'000'000, 50'000'000, 100'000'000,
                             250'000'000, 1'000'000'000, 5'000'000'000, 30'000'000'000});
inline constexpr auto kRowBounds =
    std::to_array<uint64_t>({1, 2, 4, 8, 16, 32, 64, 128, 256, 1024});

// gRPC's.
inline constexpr size_t kStatusCodes = 17;

struct alignas(64) TenantTally {
  // Whether the tenant has had anything to do with the device.
  bool used() const;

  Count unfinished;
  // Of those, the ones that have started.
  Count running;
  // The device's busy time, shared equally among the submissions that were on it.
  Count device_time;
  Count memory_bytes;
  // By status code.
  std::array<Count, kStatusCodes> finished;
  // Of work that has started and finished: until it was ready, until it started, until it ended.
  Histogram<kTimeBounds> wait, queue, execute;
};

struct alignas(64) ModuleTally {
  // The front's for the module, or 0 if the place is free.
  Count key;
  // Calls that have not started.
  Count pending;
  Count finished, failed;
  // Of the finished calls, those that had started, and their times.
  Count timed, wait, queue, execute;
};

// The time for which a device has had work. It is one word, so that a reader sees a stretch that is
// under way either wholly as that or wholly as ended.
class BusyClock {
 public:
  void Set(bool busy, Time now);
  Duration Read(Time now) const;

 private:
  // The lowest bit says that it is busy. Above it is the total, less the time if it is busy.
  Count word_;
};

struct alignas(64) DeviceTally {
  // Further modules on the device are not counted one by one.
  static constexpr size_t kMaxModules = 1024;

  Count memory_limit, pool_bytes, pool_used_bytes;
  // These count from the worker's start, as do evictions and reloads.
  Count programs_made, graphs_cached, graphs_patched, graphs_missed;
  Histogram<kRowBounds> batch_rows;
  // Places are taken from the end, so that all which a call writes is usually in one page.
  std::array<ModuleTally, kMaxModules> modules;
  BusyClock busy;
  // Submissions that are ready, and wait for a lane or a batch.
  Count queued;
  Count memory_bytes, evictions, reloads;
};

// One process's view of the memory.
class Tally {
 public:
  static absl::StatusOr<UniqueFd> CreateMemory(size_t tenants);
  static absl::StatusOr<Tally> Open(int fd, size_t tenants);

  DeviceTally& device() const { return *reinterpret_cast<DeviceTally*>(memory_.bytes().data()); }
  // There is at least one.
  std::span<TenantTally> tenants() const;

  // After a worker has gone: its work counts as UNAVAILABLE, and it holds nothing.
  void Settle(Time now) const;

 private:
  explicit Tally(Mapping memory) : memory_(std::move(memory)) {}

  Mapping memory_;
};

}  // namespace shunter::ipc
