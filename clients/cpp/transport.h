// How a session's submissions reach the daemon, and how their outcomes come back.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/clock.h"
#include "proto/ipc/step.h"
#include "shunter/client.h"

namespace shunter::client::internal {

using Callback = std::function<void()>;

// The end of one submission. Until it is done, it is guarded by its transport's mutex.
struct Outcome {
  std::atomic<bool> done = false;
  absl::Status status;
  // Zero until it is submitted.
  uint64_t id = 0;
  bool cancelled = false;
  // Somebody has begun to wait for it.
  mutable std::atomic<bool> waited = false;
  // Zero if it has a queue of its own.
  uint64_t queue = 0;
  ipc::Step::Points waits;
  ipc::Step::Points signals;
  std::vector<Callback> callbacks;
};

// What both transports do alike. Steps are in the ring's form. Thread-safe. Only Wait and Close
// block.
class Transport {
 public:
  // The daemon refuses more, so further steps wait here.
  static constexpr size_t kMaxInFlight = 65536;

  virtual ~Transport() = default;

  // Puts an id into `record`.
  void Submit(const std::shared_ptr<Outcome>& outcome, std::string& record);
  // Ends one that will now not be submitted.
  void Refuse(Outcome& outcome, const absl::Status& cause);
  void Cancel(Outcome& outcome);
  // Calls `callback` once the outcome is done, perhaps at once, and on any thread. It must be
  // quick, and must not own the connection.
  void Then(Outcome& outcome, Callback callback);

  bool Done(const Outcome& outcome);
  absl::Status Wait(const Outcome& outcome, const Patience& patience);
  // Cancels the submission if patience runs out.
  absl::Status WaitOrCancel(Outcome& outcome, const Patience& patience);
  // Where to look for what holds a submission up, best first: its signals, whose chain leads
  // through it, and the waits of its queue's unfinished work, from the earliest to its own.
  ipc::Step::Points PointsBehind(const Outcome& outcome);
  // Whether every submission has ended.
  bool Idle();
  // Whether a submission would have to wait for room.
  bool Full();
  bool ended() const { return ended_.load(); }
  // For a submission that has failed: whether the daemon has closed the transport, and blames
  // something else.
  virtual bool Excuses(const Outcome& /*outcome*/) const { return false; }

  // Fails every submission, now and later.
  void End(const absl::Status& cause);

 protected:
  using Lock = std::unique_lock<std::mutex>;

  // The mutex is held for these three.
  virtual void Send(std::string_view record) = 0;
  // There is a new callback, or the transport has ended.
  virtual void Stir() {}
  // Returns by `deadline`, and soon after `outcome` is done.
  virtual void Block(Lock& lock, const Outcome& outcome, Time deadline);
  // Takes in any completions that have come, if no thread does that by itself.
  virtual void Poll() {}
  // The daemon may never have seen these signals. Called without the mutex.
  virtual void FailSignals(const ipc::Step::Points& /*signals*/, const absl::Status& /*cause*/) {}

  // Sends a step that has no outcome, in order with the others.
  void Enqueue(std::string_view record);
  // With the mutex held. Follow one or more with Announce.
  void Complete(uint64_t id, absl::Status status);
  // Wakes waiters and runs callbacks. It lets go of the mutex for those.
  void Announce(Lock& lock);

  bool has_unfinished() const { return !unfinished_.empty(); }
  bool has_callbacks() const { return awaited_ > 0; }

  std::mutex mutex_;
  std::condition_variable changed_;

 private:
  struct Held {
    std::string record;
    bool has_outcome = false;
  };

  void Settle(Outcome& outcome, absl::Status status);
  void SendCancel(uint64_t id);

  absl::flat_hash_map<uint64_t, std::shared_ptr<Outcome>> unfinished_;
  uint64_t last_id_ = 0;
  uint64_t last_sent_ = 0;
  size_t in_flight_ = 0;
  std::deque<Held> held_;
  // Callbacks that are registered, and those that are ready to run.
  size_t awaited_ = 0;
  std::vector<Callback> due_;
  // Why it ended; OK until then.
  absl::Status end_;
  std::atomic<bool> ended_ = false;
};

}  // namespace shunter::client::internal
