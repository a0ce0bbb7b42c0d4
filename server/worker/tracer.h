#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backends/hal/device.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

inline int64_t Nanoseconds(Time time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

// Gathers one internal::Activity.
class Tracer {
 public:
  // `room` is for submissions and slices together.
  Tracer(uint32_t room, Time now) : room_(room), since_(now) {}

  void Issued(uint64_t id, hal::Ticket ticket, std::string label, Time now);
  void Ended(const hal::Completion& completion, Time now);
  void Waited(uint64_t id, const std::string& what, Time from, Time to);

  // Null if there is no room. The result has the submission's slices, and the caller fills in the
  // rest. `number` rises in the order of submission.
  internal::Activity::Submission* Add(uint64_t id, uint64_t number);

  internal::Activity Take() &&;

 private:
  using Slice = internal::Activity::Slice;

  bool TakeRoom();

  uint32_t room_;
  const Time since_;
  bool truncated_ = false;
  // By their tickets' lanes and numbers.
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, std::pair<uint64_t, Slice>> issued_;
  absl::flat_hash_map<uint64_t, std::vector<Slice>> slices_;
  std::map<uint64_t, internal::Activity::Submission> submissions_;
};

}  // namespace shunter::worker
