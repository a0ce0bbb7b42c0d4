#pragma once

#include <atomic>
#include <cstdint>

namespace shunter::api::kserve {

// Bounds the memory that many requests hold between them. Thread-safe.
class ByteBudget {
 public:
  // One request's part, which it gives back as it ends. Not thread-safe.
  class Share {
   public:
    explicit Share(ByteBudget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { Release(); }

    // False, and takes nothing, if the budget does not have that much left.
    bool Grow(uint64_t bytes) {
      uint64_t left = budget_.left_;
      do {
        if (bytes > left) return false;
      } while (!budget_.left_.compare_exchange_weak(left, left - bytes));
      bytes_ += bytes;
      return true;
    }

    // After this the share may outlive the budget.
    void Release() {
      if (bytes_ != 0) budget_.left_ += bytes_;
      bytes_ = 0;
    }

   private:
    ByteBudget& budget_;
    uint64_t bytes_ = 0;
  };

  explicit ByteBudget(uint64_t bytes) : left_(bytes) {}

 private:
  std::atomic<uint64_t> left_;
};

}  // namespace shunter::api::kserve
