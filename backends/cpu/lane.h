#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "backends/cpu/node.h"
#include "backends/cpu/thread_pool.h"
#include "backends/hal/device.h"
#include "backends/hal/scratch.h"

namespace shunter::cpu {

// An ordered queue of work with a thread of its own. When it is idle, work that
// should be over before that thread could wake is done by the caller of Issue.
class Lane {
 public:
  // All of these outlive the lane.
  struct Shared {
    const hal::DeviceOptions& options;
    const Node& node;
    hal::Scratch& scratch;
    // Held by the lane that is in the shared block.
    std::mutex& scratch_turn;
    ThreadPool& pool;
    RightOfWay& way;
  };

  enum class Kind { kOrdinary, kUrgent, kCopy };

  Lane(uint32_t index, Kind kind, const Shared& shared);
  ~Lane();

  // As in hal::Device, and from one thread.
  hal::Ticket Issue(std::span<const hal::Operation> operations, bool timed, bool yields);
  void Poll(std::vector<hal::Completion>& completions);

 private:
  struct Work {
    hal::Ticket ticket;
    std::span<const hal::Operation> operations;
    uint64_t scratch_size = 0;
    bool timed = false;
    bool yields = false;
  };

  // Scratch that no other lane is using.
  struct Room {
    std::unique_lock<std::mutex> turn;
    hal::Scratch::Block block;
  };

  std::optional<Room> FindRoom(uint64_t size) const;
  Room AwaitRoom(uint64_t size) const;
  bool IsQuick(std::span<const hal::Operation> operations) const;
  void Serve();
  // Called with the lock held, which it lets go of meanwhile. It has `room` already if it is on the
  // caller of Issue.
  void Complete(const Work& work, std::optional<Room> room, std::unique_lock<std::mutex>& lock);
  absl::Status Execute(std::span<const hal::Operation> operations, const Room& room,
                       Courtesy courtesy);

  const uint32_t index_;
  const Kind kind_;
  const Shared shared_;
  uint64_t issued_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> queue_;
  bool busy_ = false;
  bool stopping_ = false;
  std::vector<hal::Completion> completions_;
  // Those of them that have the right of way. They keep it until Poll, which needs a core too.
  size_t claims_ = 0;
  // Lets Poll pass over the lane without the mutex.
  std::atomic<bool> has_completions_ = false;

  std::thread thread_;
};

}  // namespace shunter::cpu
