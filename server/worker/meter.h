#pragma once

#include <cstdint>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "base/clock.h"
#include "proto/ipc/tally.h"

namespace shunter::worker {

// Counts and times clients' submissions, in the device's tally. It reads no clock, and with no
// tally does nothing. For the scheduler thread only.
class Meter {
 public:
  // What it knows of one submission. One that has not Arrived is not counted.
  struct Mark {
    ipc::TenantTally* tenant = nullptr;
    // That place is the module's only while it has this key.
    ipc::ModuleTally* module = nullptr;
    uint64_t key = 0;
    Time started = kNever;
    uint64_t share_at_start = 0;
  };

  explicit Meter(const ipc::Tally* tally);

  // Null if there is no tally.
  ipc::DeviceTally* device() const { return device_; }
  std::span<ipc::TenantTally> tenants() const { return tenants_; }

  void AddModule(uint64_t key);
  void RemoveModule(uint64_t key);

  // `module` is 0 for work that is no call. A number that no tenant has means the first.
  void Arrive(Mark& mark, uint32_t tenant, uint64_t module);
  // Only the first counts.
  void Start(Mark& mark, Time now);
  void Finish(const Mark& mark, absl::StatusCode code, Time arrived, Time ready, Time now);

  void CountBatch(uint64_t rows);
  // Whether the device has work from now on.
  void SetBusy(bool busy, Time now) {
    if (busy != busy_ && device_ != nullptr) ChangeBusy(busy, now);
  }

 private:
  static ipc::ModuleTally* ModuleOf(const Mark& mark);
  void ChangeBusy(bool busy, Time now);
  void Advance(Time now);

  ipc::DeviceTally* const device_;
  const std::span<ipc::TenantTally> tenants_;
  absl::flat_hash_map<uint64_t, ipc::ModuleTally*> modules_;
  bool busy_ = false;
  uint64_t running_ = 0;
  // The nanoseconds that a submission would have had, up to `advanced_`, had it always been
  // running.
  uint64_t share_ = 0;
  Time advanced_;
};

}  // namespace shunter::worker
