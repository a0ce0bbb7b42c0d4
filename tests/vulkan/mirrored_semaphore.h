#pragma once

#include <sys/mman.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

// Lavapipe shares no semaphores. So for the stand-in driver, an opaque fd is a memfd that holds one
// word, and each process keeps its own semaphore and that word at the higher of their values.
class MirroredSemaphore {
 public:
  // Lavapipe's.
  struct Calls {
    PFN_vkGetSemaphoreCounterValue read;
    PFN_vkSignalSemaphore signal;
    PFN_vkWaitSemaphores wait;
  };

  static int CreateFd() {
    const int fd = memfd_create("stand-in-semaphore", MFD_CLOEXEC);
    return ftruncate(fd, sizeof(uint64_t)) == 0 ? fd : -1;
  }

  static bool Takes(int fd) { return lseek(fd, 0, SEEK_END) == sizeof(uint64_t); }

  // Takes over the fd.
  MirroredSemaphore(Calls calls, VkDevice device, VkSemaphore semaphore, int fd)
      : calls_(calls),
        device_(device),
        semaphore_(semaphore),
        fd_(fd),
        word_(static_cast<std::atomic<uint64_t>*>(
            mmap(nullptr, sizeof(uint64_t), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))),
        thread_([this](const std::stop_token& stop) { Follow(stop); }) {}

  ~MirroredSemaphore() {
    thread_ = {};
    munmap(word_, sizeof(uint64_t));
    close(fd_);
  }

  int fd() const { return fd_; }

  // Brings both to the highest of their values and `least`, and returns that.
  uint64_t Level(uint64_t least) {
    const std::lock_guard lock(mutex_);
    uint64_t own = 0;
    calls_.read(device_, semaphore_, &own);
    uint64_t shared = *word_;
    least = std::max(least, own);
    while (shared < least && !word_->compare_exchange_weak(shared, least)) {
    }
    const VkSemaphoreSignalInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO, nullptr,
                                        semaphore_, std::max(shared, least)};
    if (info.value > own) calls_.signal(device_, &info);
    return info.value;
  }

 private:
  void Follow(const std::stop_token& stop) {
    constexpr uint64_t kPollNanoseconds = 5'000'000;
    for (uint64_t next = Level(0) + 1; next != 0 && !stop.stop_requested(); next = Level(0) + 1) {
      const VkSemaphoreWaitInfo info = {
          VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &semaphore_, &next};
      calls_.wait(device_, &info, kPollNanoseconds);
    }
  }

  const Calls calls_;
  VkDevice device_;
  VkSemaphore semaphore_;
  const int fd_;
  std::atomic<uint64_t>* const word_;
  std::mutex mutex_;
  std::jthread thread_;
};
