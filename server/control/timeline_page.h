#pragma once

#include <memory>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "base/file.h"
#include "proto/ipc/ring_layout.h"
#include "server/control/shared_timeline.h"

namespace shunter::control {

// A session's ipc::TimelinePage. Thread-safe.
class TimelinePage : public std::enable_shared_from_this<TimelinePage> {
 public:
  static absl::StatusOr<std::shared_ptr<TimelinePage>> Create();

  // It can be mapped only for reading. Valid once, for handing over.
  UniqueFd TakeFd() { return std::move(fd_); }

  // Keeps `slot` up to date with `timeline`, in place of whatever it showed.
  absl::Status Mirror(SharedTimeline& timeline, uint32_t slot);

 private:
  // False if the slot has moved on to another timeline.
  bool Publish(uint32_t slot, uint64_t use, const Timeline& timeline);

  UniqueFd fd_;
  Mapping mapping_;
  std::mutex mutex_;
  // How often each slot has been given a timeline.
  absl::flat_hash_map<uint32_t, uint64_t> uses_;
};

}  // namespace shunter::control
