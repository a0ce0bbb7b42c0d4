#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "server/control/buffer.h"

namespace shunter::control {

// Copies between devices. If one device can map the other's buffer, it makes the copy in one step.
// If not, the bytes pass through two blocks of pinned host memory, so that one device fills a block
// while the other empties one. The front itself touches no byte. Thread-safe.
class Relays {
 public:
  // Both ranges have been checked.
  struct Copy {
    std::shared_ptr<Buffer> from;
    uint64_t from_offset = 0;
    std::shared_ptr<Buffer> to;
    uint64_t to_offset = 0;
    uint64_t size = 0;
    int32_t priority = 0;
    uint32_t tenant = 0;
    // The buffers' workers when its turn came. It does not go on with their successors.
    Link from_link;
    Link to_link;
  };

  // For the relayed Submit that goes to `worker`: makes the copy when the worker says that its turn
  // has come, and tells the worker how it went.
  Worker::Inspect Serve(std::shared_ptr<const Copy> copy, std::shared_ptr<Worker> worker);

  // No copy makes a buffer suspect while this is held. So what is checked and sent under it reaches
  // its worker ahead of any such news.
  std::shared_lock<std::shared_mutex> DeferSuspicion() { return std::shared_lock(suspecting_); }

 private:
  class Staged;

  void Run(Copy given, const Done& ended);
  void Stage(const std::shared_ptr<const Copy>& copy, const Done& done);
  // Starts the staged copies that there is room for, after `ended` have made some.
  void Admit(size_t ended);
  void TakeBlock(const Link& link, const Buffer::Created& taken);
  void ReturnBlock(std::shared_ptr<Buffer> block);

  std::shared_mutex suspecting_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Staged>> waiting_;
  size_t running_ = 0;
  bool admitting_ = false;
  // The most recently used last.
  std::deque<std::shared_ptr<Buffer>> idle_;
};

}  // namespace shunter::control
