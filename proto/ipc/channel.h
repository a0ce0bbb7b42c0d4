#pragma once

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
  // The caller is the front, or a client.
  enum class Side { kCaller, kWorker };

  // The memory for both sides.
  static absl::StatusOr<UniqueFd> CreateMemory();
  // With an `eventfd`, the other side is woken through it and not through the futex.
  static absl::StatusOr<Channel> Open(int memory, Side side, UniqueFd eventfd = {});

  // At most kMaxRecordBytes. It never blocks: what does not fit is kept, in order, for Flush.
  // Returns false if anything is kept.
  bool Send(std::string_view record);
  bool Flush();
  bool has_kept() const { return !kept_.empty(); }

  // False if there is no record. Fails if the other side has broken the layout.
  absl::StatusOr<bool> Receive(std::string& record);
  bool has_record() const { return in_->written.load() != in_->read.load(); }
  // For the receiver: how far the other side has written, and how far this side has read.
  uint64_t end() const { return in_->written.load(); }
  uint64_t position() const { return read_; }

  // Returns when there is a record, after a Wake since the last Sleep, or at `deadline`, and
  // sometimes for no reason. Until `spin_until` it keeps the core, offering it to other threads.
  void Sleep(Time spin_until, Time deadline);
  void Wake();

  // For a receiver that sleeps elsewhere: whether the other side is to write to its eventfd.
  void SetAsleep(bool asleep) { in_->doorbell.store(asleep ? kAsleep : kAwake); }

  // Between these the caller looks for records itself, so the other side wakes nobody.
  void StartWatching() { in_->watchers.fetch_add(1); }
  void StopWatching();

  // Tells the other side why no more records will come.
  void Close(const absl::Status& cause, uint64_t culprit = 0);
  // OK while the other side has not done so.
  absl::Status closure() const;
  // As in Closure, once the other side has done so.
  uint64_t culprit() const { return rings().closure.culprit; }

 private:
  Channel(Mapping mapping, Side side, UniqueFd eventfd);
  Rings& rings() const { return *reinterpret_cast<Rings*>(mapping_.bytes().data()); }
  bool TryWrite(std::string_view record);

  Mapping mapping_;
  UniqueFd eventfd_;
  Ring* in_;
  Ring* out_;
  uint64_t read_ = 0;
  uint64_t written_ = 0;
  // The other side's position when it was last looked at. Looking costs a cache miss.
  uint64_t known_read_ = 0;
  std::deque<std::string> kept_;
};

}  // namespace shunter::ipc
