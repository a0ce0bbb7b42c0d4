#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace shunter::worker {

// Hears the eventfds of quiet clients, on a thread of its own, so that the scheduler thread looks
// only at the rings of busy ones. Each client has its own, so none can swallow another's wake-up.
class Doorbells {
 public:
  // `wake` is called, from that thread, when there is something to Take.
  explicit Doorbells(std::function<void()> wake);
  ~Doorbells();

  absl::Status Add(uint64_t client, int eventfd);
  void Remove(int eventfd);

  // The clients that have rung since the last call. Cheap when there are none.
  std::vector<uint64_t> Take();

 private:
  void Listen();

  const std::function<void()> wake_;
  const UniqueFd epoll_;
  const UniqueFd stop_;
  std::mutex mutex_;
  std::vector<uint64_t> rung_;
  std::atomic<bool> any_ = false;
  std::thread thread_;
};

}  // namespace shunter::worker
