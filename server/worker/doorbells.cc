#include "server/worker/doorbells.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/status.h"

namespace shunter::worker {
namespace {

// No client has this number.
constexpr uint64_t kStop = 0;

}  // namespace

Doorbells::Doorbells(std::function<void()> wake)
    : wake_(std::move(wake)), epoll_(epoll_create1(EPOLL_CLOEXEC)), stop_(eventfd(0, EFD_CLOEXEC)) {
  if (Add(kStop, stop_.get()).ok()) thread_ = std::thread([this] { Listen(); });
}

Doorbells::~Doorbells() {
  eventfd_write(stop_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

// Edge-triggered and never read: the client shares the file, and could make a read block.
absl::Status Doorbells::Add(uint64_t client, int eventfd) {
  epoll_event event = {.events = EPOLLIN | EPOLLET, .data = {.u64 = client}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, eventfd, &event) == 0) return absl::OkStatus();
  return SystemError("cannot watch a ring's eventfd", errno);
}

void Doorbells::Remove(int eventfd) { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, eventfd, nullptr); }

std::vector<uint64_t> Doorbells::Take() {
  if (!any_.load(std::memory_order_relaxed)) return {};
  const std::lock_guard lock(mutex_);
  any_ = false;
  return std::exchange(rung_, {});
}

void Doorbells::Listen() {
  std::array<epoll_event, 64> events = {};
  while (true) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), -1);
    {
      const std::lock_guard lock(mutex_);
      for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
        const uint64_t client = event.data.u64;
        if (client == kStop) return;
        if (std::ranges::count(rung_, client) == 0) rung_.push_back(client);
      }
      any_ = true;
    }
    wake_();
  }
}

}  // namespace shunter::worker
