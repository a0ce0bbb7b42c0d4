#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "clients/cpp/local_socket.h"
#include "clients/cpp/transport.h"

namespace shunter::client::internal {

// A session's timelines, as its ipc::TimelinePage shows them. Thread-safe.
class TimelineView {
 public:
  // The number of a slot that shows one timeline for as long as this is held. The view outlives it.
  using Slot = std::shared_ptr<const uint32_t>;

  TimelineView(LocalSocket& socket, Mapping page) : socket_(socket), mapping_(std::move(page)) {}
  ~TimelineView() { Close(); }

  absl::StatusOr<Slot> Mirror(uint64_t timeline, const Patience& patience);

  // The timeline's value once that is at least `value`. Nothing if it never will be, or if the view
  // has closed.
  absl::StatusOr<std::optional<uint64_t>> Wait(const Slot& slot, uint64_t value,
                                               const Patience& patience);

  // Calls `callback`, as Transport::Then does, once Wait would return. If `wanted` expires first,
  // it may not.
  void Then(const Slot& slot, uint64_t value, const std::shared_ptr<void>& wanted,
            Callback callback);

  // Ends every wait.
  void Close();

 private:
  struct Watch {
    Slot slot;
    uint64_t value = 0;
    std::weak_ptr<void> wanted;
    Callback callback;
  };

  const ipc::TimelinePage& page() const {
    return *reinterpret_cast<const ipc::TimelinePage*>(mapping_.bytes().data());
  }
  bool IsOver(uint32_t slot, uint64_t value) const;
  void RunWatches();

  LocalSocket& socket_;
  const Mapping mapping_;
  std::atomic<bool> closed_ = false;

  std::mutex slots_mutex_;
  std::vector<uint32_t> free_slots_;
  uint32_t slots_used_ = 0;

  std::mutex mutex_;
  std::condition_variable watched_;
  std::list<Watch> watches_;
  std::once_flag closing_;
  // Started by the first watch.
  std::thread thread_;
};

}  // namespace shunter::client::internal
