#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file.h"
#include "proto/ipc/ring_layout.h"

namespace shunter::ipc {

// One side of a Rings. One thread at a time may send, one may receive and one may sleep. The other
// calls are thread-safe.
class Channel {
 public:
  enum class Side { kCreator, kPeer };

  // The memory for both sides.
  static absl::StatusOr<UniqueFd> CreateMemory();
  static absl::StatusOr<Channel> Open(int memory, Side side);

  // At most kMaxRecordBytes. It never blocks: what does not fit is kept, in order, for Flush.
  // Returns false if anything is kept.
  bool Send(std::string_view record);
  bool Flush();

  // False if there is no record. Fails if the other side has broken the layout.
  absl::StatusOr<bool> Receive(std::string& record);

  bool has_record() const { return in_->written.load() != in_->read.load(); }

  // Returns when there is a record, after a Wake since the last Sleep, or at `deadline`, and
  // sometimes for no reason. Until `spin_until` it keeps the core, offering it to other threads.
  void Sleep(Time spin_until, Time deadline);
  void Wake();

  // Between these the caller looks for records itself, so the other side wakes nobody.
  void StartWatching() { in_->watchers.fetch_add(1); }
  void StopWatching();

 private:
  Channel(Mapping mapping, Side side);
  bool TryWrite(std::string_view record);

  Mapping mapping_;
  Ring* in_;
  Ring* out_;
  uint64_t read_ = 0;
  uint64_t written_ = 0;
  std::deque<std::string> kept_;
};

}  // namespace shunter::ipc
